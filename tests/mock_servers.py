"""Mock servers, on loopback, of a Cloud Storage bucket and of the Hugging Face Hub."""

import email
import hashlib
import itertools
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit


@contextmanager
def serve_requests(build_response):
    """Yield the address of a server for `build_response(method, path, query, headers, body)`.

    That function returns the status, the body and the headers.
    """

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def handle_request(self):
            url, body = urlsplit(self.path), self.rfile.read(int(self.headers.get("Content-Length", 0)))
            with lock:
                status, content, headers = build_response(
                    self.command, url.path, dict(parse_qsl(url.query)), self.headers, body
                )
            content = content if isinstance(content, bytes) else json.dumps(content).encode()
            self.send_response(status)
            for name, value in {"Content-Type": "application/json", "Content-Length": len(content), **headers}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else content)
            # A body that is shorter than its stated length simulates a dropped connection.
            self.close_connection |= len(content) < headers.get("Content-Length", 0)

        do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = handle_request

        def log_message(self, *_):
            pass

    lock = threading.Lock()
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


_NOT_FOUND = 404, {"error": {"code": 404, "message": "Not Found"}}, {}


def create_hub_handler(directory):
    """Serves the files of `directory` as the repository `someone/captioner`."""

    def build_response(method, path, query, headers, body):
        match = re.fullmatch(r"/someone/captioner/resolve/\w+/([\w.]+)", path)
        if not match or not (directory / match[1]).exists():
            return _NOT_FOUND
        content = (directory / match[1]).read_bytes()
        return 200, content, {"X-Repo-Commit": "a" * 40, "ETag": hashlib.sha1(content).hexdigest()}

    return build_response


class VersionedHub:
    """Serves `commits`, a mapping from commit to file content, under every repository and file name.

    `main` is the last commit. `failures[method]` yields the error statuses of the next requests with that method.
    """

    def __init__(self, commits):
        self.commits, self.failures, self.requests = commits, {}, []

    def __call__(self, method, path, query, headers, body):
        if not (match := re.search(r"/resolve/(\w+)/", path)):
            return _NOT_FOUND
        self.requests.append((method, match[1]))
        if status := next(self.failures.get(method, iter(())), None):
            return status, b"", {}
        commit = list(self.commits)[-1] if match[1] == "main" else match[1]
        if commit not in self.commits:
            return _NOT_FOUND
        content = self.commits[commit]
        return 200, content, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(content).hexdigest()}


@contextmanager
def configure_bucket_client(address, monkeypatch):
    """Point this process's gcsfs at a mock server, without credentials."""
    import fsspec

    monkeypatch.setenv("STORAGE_EMULATOR_HOST", f"http://{address}")
    monkeypatch.setenv("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")
    monkeypatch.setitem(fsspec.config.conf, "gcs", {"token": "anon", "endpoint_url": f"http://{address}"})
    try:
        yield
    finally:
        fsspec.get_filesystem_class("gcs").clear_instance_cache()


class Bucket:
    """As much of Cloud Storage's JSON API as gcsfs and TensorStore use."""

    def __init__(self):
        self.objects, self._uploads, self._numbers = {}, {}, itertools.count(1)

    def _get_metadata(self, name):
        content, generation = self.objects[name]
        times = dict.fromkeys(("timeCreated", "updated"), "2020-01-01T00:00:00.000Z")
        return {"bucket": "bucket", "name": name, "size": str(len(content)), "generation": str(generation), **times}

    def _put_object(self, name, content):
        self.objects[name] = content, next(self._numbers)
        return 200, self._get_metadata(name), {}

    def _list_objects(self, prefix="", delimiter=None, **_):
        names = sorted(name for name in self.objects if name.startswith(prefix))
        nested = [name for name in names if delimiter and "/" in name[len(prefix) :]]
        prefixes = sorted({name[: name.index("/", len(prefix)) + 1] for name in nested})
        return (
            200,
            {"items": [self._get_metadata(name) for name in names if name not in nested], "prefixes": prefixes},
            {},
        )

    def _upload_object(self, query, headers, body):
        if "upload_id" in query:
            upload = self._uploads[query["upload_id"]]
            upload[1] += body
            unfinished = headers["Content-Range"].endswith("/*")
            return (308, b"", {"Range": f"bytes=0-{len(upload[1]) - 1}"}) if unfinished else self._put_object(*upload)
        if query["uploadType"] == "resumable":
            self._uploads[number := str(next(self._numbers))] = [json.loads(body)["name"], b""]
            return 200, b"", {"Location": f"http://{headers['Host']}/upload/storage/v1/b/bucket/o?upload_id={number}"}
        if query["uploadType"] == "multipart":
            message = email.message_from_bytes(f"Content-Type: {headers['Content-Type']}\n\n".encode() + body)
            metadata, content = (part.get_payload(decode=True) for part in message.get_payload())
            return self._put_object(json.loads(metadata)["name"], content)
        return self._put_object(query["name"], body)

    def __call__(self, method, path, query, headers, body):
        if not (match := re.search(r"/b/bucket(/o)?(?:/([^/]+))?/?$", path)):
            return _NOT_FOUND
        name = unquote(match[2] or query.get("name", ""))
        generation = str(self.objects.get(name, (b"", 0))[1])
        if query.get("ifGenerationMatch", generation) != generation:
            return 412, b"", {}
        if path.startswith("/upload"):
            return self._upload_object(query, headers, body)
        if not name:
            return self._list_objects(**query) if match[1] else (200, {"name": "bucket"}, {})
        if name not in self.objects:
            return _NOT_FOUND
        if query.get("ifGenerationNotMatch") == generation:
            return 304, b"", {}
        if method == "DELETE":
            del self.objects[name]
            return 204, b"", {}
        if query.get("alt") != "media":
            return 200, self._get_metadata(name), {}
        content, metadata = self.objects[name][0], {"x-goog-generation": generation, "Content-Type": "text/plain"}
        if span := re.fullmatch(r"bytes=(\d+)-(\d*)", headers.get("Range", "")):
            part = content[int(span[1]) : int(span[2] or len(content)) + 1]
            return (
                206,
                part,
                metadata | {"Content-Range": f"bytes {span[1]}-{int(span[1]) + len(part) - 1}/{len(content)}"},
            )
        return 200, content, metadata
