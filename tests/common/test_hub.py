"""Downloads from a loopback Hub: pinned revisions, rate limits and outages."""

import hashlib
import itertools
import time

import huggingface_hub.constants

# The library imports this lazily, and binds constants as default arguments, which would outlive a monkeypatch.
import huggingface_hub.file_download
import pytest
from mock_servers import VersionedHub, serve_requests
from support import needs_download

from caption_jax import UserError
from caption_jax.common import hub
from caption_jax.encoders.architectures import ENCODERS
from caption_jax.encoders.text import TEXT_ENCODERS
from caption_jax.encoders.weights import WEIGHTS_FILE, find_weights
from caption_jax.encoders.word_vectors import DEFAULT_VECTORS
from caption_jax.storage.model_directory import find_model

REPOSITORY = "timm/resnet50.a1_in1k"
PINNED_COMMIT = "767268603ca0cb0bfe326fa87277f19c419566ef"
OTHER_COMMIT = "b" * 40


class ExportHub(VersionedHub):
    """Also serves an export's weights, as a blob of their own. `weights_failures[method]` is a persistent status."""

    def __init__(self, commits):
        super().__init__(commits)
        self.weights_failures = {}

    def __call__(self, method, path, *request):
        status, content, headers = super().__call__(method, path, *request)
        if status != 200 or not path.endswith("/weights.safetensors"):
            return status, content, headers
        if method in self.weights_failures:
            return self.weights_failures[method], b"", {}
        content += b" weights"
        return status, content, headers | {"ETag": hashlib.sha1(content).hexdigest()}


@pytest.fixture
def server(tmp_path, monkeypatch):
    handler = ExportHub({PINNED_COMMIT: b"pinned", OTHER_COMMIT: b"main"})
    constants = huggingface_hub.constants
    with serve_requests(handler) as address:
        monkeypatch.setattr(constants, "ENDPOINT", f"http://{address}")
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", f"http://{address}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(time, "sleep", lambda seconds: None)
        yield handler


def test_timeout_beyond_the_range_of_the_http_client_still_downloads(server, monkeypatch):
    for name in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
        monkeypatch.setattr(huggingface_hub.constants, name, 10**12)
    assert find_weights(REPOSITORY).read_bytes() == b"pinned"


def read_export_files():
    directory = find_model("someone/captioner").path
    return [(directory / name).read_bytes() for name in ("model.json", "weights.safetensors")]


def cache_main_branch(server):
    huggingface_hub.hf_hub_download(REPOSITORY, WEIGHTS_FILE)
    server.requests.clear()


def test_default_weights_use_the_pinned_revision_and_other_repositories_use_main(server):
    assert find_weights(REPOSITORY).read_bytes() == b"pinned"
    assert find_weights("someone/encoder").read_bytes() == b"main"
    server.requests.clear()
    assert find_weights(REPOSITORY).read_bytes() == b"pinned" and not server.requests


def test_default_repositories_are_pinned():
    unpinned = {ENCODERS[name].repository for name in ("resnet101", "resnet152", "vgg19", "pixels")}
    defaults = {DEFAULT_VECTORS, *TEXT_ENCODERS.values(), *(encoder.repository for encoder in ENCODERS.values())}
    assert set(hub.PINNED_REVISIONS) == defaults - unpinned


@pytest.mark.slow
@needs_download
def test_pinned_revisions_exist():
    for repository, revision in hub.PINNED_REVISIONS.items():
        url = huggingface_hub.hf_hub_url(repository, WEIGHTS_FILE, revision=revision)
        assert huggingface_hub.get_hf_file_metadata(url, retry_on_errors=True).commit_hash == revision


def test_cached_main_branch_at_the_pinned_commit_needs_no_request(server):
    del server.commits[OTHER_COMMIT]
    cache_main_branch(server)
    assert find_weights(REPOSITORY).read_bytes() == b"pinned" and not server.requests


def test_identical_file_of_another_revision_is_not_downloaded_again(server, capsys):
    server.commits[OTHER_COMMIT] = b"pinned"
    cache_main_branch(server)
    assert find_weights(REPOSITORY).parent.name == PINNED_COMMIT
    assert {method for method, _ in server.requests} == {"HEAD"} and "Downloading" not in capsys.readouterr().err


@pytest.mark.parametrize("status", [403, 429, 503])
def test_failed_size_probe_is_not_fatal(server, status):
    server.failures["HEAD"] = iter([status])
    assert find_weights("someone/encoder").read_bytes() == b"main"


@pytest.mark.parametrize("method", ["HEAD", "GET"])
@pytest.mark.parametrize("status", [429, 503])
def test_transient_errors_are_retried(server, method, status):
    server.failures[method] = iter([status] * 3)
    assert find_weights(REPOSITORY).read_bytes() == b"pinned"


@pytest.mark.parametrize("method", ["HEAD", "GET"])
@pytest.mark.parametrize("status", [429, 503])
def test_persistent_errors_fall_back_to_the_cache_or_report_the_status(server, capsys, method, status):
    cache_main_branch(server)
    server.failures[method] = itertools.repeat(status)
    assert find_weights(REPOSITORY).read_bytes() == b"main"
    assert "Using the cached file" in capsys.readouterr().err
    with pytest.raises(UserError, match=f"HTTP {status}"):
        find_weights("someone/encoder")


def test_offline_mode_falls_back_to_the_cache(server, monkeypatch):
    cache_main_branch(server)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert find_weights(REPOSITORY).read_bytes() == b"main" and not server.requests


def test_failed_update_keeps_the_cached_file(server):
    hub.download_file("someone/captioner", "model.json")
    server.commits["c" * 40] = b"update"
    server.failures["GET"] = itertools.repeat(503)
    # The library moves its `main` reference before the download, so the second call starts from another state.
    for _ in range(2):
        assert hub.download_file("someone/captioner", "model.json", check_for_update=True).read_bytes() == b"main"


def test_invalid_repository_id_is_a_user_error(server):
    with pytest.raises(UserError, match="Check the name"):
        find_weights("no/such/directory")


@pytest.mark.parametrize(("method", "status"), [("HEAD", 404), ("HEAD", 429), ("GET", 429), ("GET", 503)])
def test_partial_model_update_falls_back_to_the_newest_complete_snapshot(server, capsys, method, status):
    # The newest commit is neither the first nor the last in alphabetical order.
    for commit, content in [("1" * 40, b"first"), ("f" * 40, b"second"), ("5" * 40, b"third")]:
        server.commits[commit] = content
        assert read_export_files() == [content, content + b" weights"]

    server.commits["c" * 40] = b"update"
    server.weights_failures[method] = status
    # The second call starts with the update's model.json in the cache.
    for _ in range(2):
        assert read_export_files() == [b"third", b"third weights"]
        assert "Using the cached snapshot" in capsys.readouterr().err

    server.weights_failures.clear()
    assert read_export_files() == [b"update", b"update weights"]


@pytest.mark.parametrize("only_weights_fail", [False, True])
@pytest.mark.parametrize("status", [401, 404, 429, 503])
def test_model_error_suggests_checking_the_name_only_if_not_found(server, status, only_weights_fail):
    if only_weights_fail:
        server.weights_failures["HEAD"] = status
    else:
        server.failures["HEAD"] = itertools.repeat(status)
    with pytest.raises(UserError, match=f"HTTP {status}") as raised:
        find_model("someone/captioner")
    assert ("Check the name" in str(raised.value)) == (status in (401, 404))
    assert ("try again later" in str(raised.value)) == (status in (429, 503))


def test_offline_model_error_does_not_suggest_checking_the_name(server, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(UserError, match=r"Offline.*Check the network"):
        find_model("someone/captioner")


def test_invalid_model_repository_id_suggests_checking_the_name(server):
    with pytest.raises(UserError, match="Check the name"):
        find_model("someone/two--hyphens")
