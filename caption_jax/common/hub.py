"""Downloads from the Hugging Face Hub, through the cache of `huggingface_hub`."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from caption_jax.common import console

# The default weights are pinned to commits, so that a push to one of these repositories cannot change results.
PINNED_REVISIONS = {
    "HuggingFaceTB/SmolVLM-256M-Instruct": "d039ab0d4b9311b617e8ffec1d06c8464364aeb3",
    "facebook/detr-resnet-50": "1d5f47bd3bdd2c4bbfa585418ffe6da5028b4c0b",
    "google-bert/bert-base-uncased": "86b5e0934494bd15c9632b12f734a8a67f723594",
    "google/siglip-base-patch16-224": "7fd15f0689c79d79e38b1c2e2e2370a7bf2761ed",
    "sentence-transformers/all-MiniLM-L6-v2": "1110a243fdf4706b3f48f1d95db1a4f5529b4d41",
    "timm/resnet50.a1_in1k": "767268603ca0cb0bfe326fa87277f19c419566ef",
    "timm/vgg16.tv_in1k": "b8d8aa2dd860af9233c8c67385a8097fd6c35d3f",
}

_RETRY_DELAYS_SECONDS = (1, 4, 16)
# The HTTP client raises OverflowError on connecting if a timeout exceeds 2**31 milliseconds.
_MAX_TIMEOUT_SECONDS = 86_400


class HubError(Exception):
    """A download failed. The message is the cause, such as the HTTP status."""

    @property
    def is_not_found(self) -> bool:
        """Whether the repository or file is missing or inaccessible, as opposed to a rate limit or an outage."""
        from huggingface_hub import errors

        if isinstance(self.__cause__, errors.HFValidationError | errors.RepositoryNotFoundError):
            return True
        # Without a token, the Hub responds to a request for a missing repository with 401.
        response = _find_response(self.__cause__)
        return response is not None and response.status_code in (401, 404)


def download_file(repository: str, name: str, *, revision: str | None = None, check_for_update: bool = False) -> Path:
    """Return the cached path of a file, after downloading it if necessary.

    Args:
        repository: The repository id.
        name: The file's name in the repository.
        revision: A commit. The default is the entry in `PINNED_REVISIONS`, or else the main branch.
        check_for_update: Whether to check the Hub for an update of a file that is already cached.

    Returns:
        The file's path. If the Hub fails and `revision` is not given, this can be a cached file of another revision.

    Raises:
        HubError: The download failed and the cache has no copy.
    """
    fallback = None if revision else _find_fallback_file(repository, name)
    revision = revision or PINNED_REVISIONS.get(repository)
    cached = _find_cached_file(repository, name, revision)
    if cached and not check_for_update:
        return cached
    _limit_timeouts()
    try:
        if not cached:
            try:
                _report_download_size(repository, name, revision, fallback)
            except Exception:
                # A cached copy avoids the wait for retries. Without one, the download is attempted regardless.
                if fallback:
                    raise
        return _download_with_retries(repository, name, revision)
    # The exceptions of huggingface_hub and of its HTTP client have no common base class.
    except Exception as error:
        cause = _describe_error(error)
        if not (fallback := cached or fallback):
            raise HubError(cause) from error
        console.log_warning(f"Cannot download {name} of {repository} ({cause}). Using the cached file {fallback}")
        return fallback


def download_snapshot(repository: str, names: Sequence[str]) -> Path:
    """Download several files of one commit, after checking the Hub for an update.

    Args:
        repository: The repository id.
        names: The names of files at the top level of the repository.

    Returns:
        The cached directory that contains all the files. If the Hub fails, it is the newest such directory.

    Raises:
        HubError: A download failed and no cached snapshot has all the files.
    """
    try:
        snapshot = download_file(repository, names[0], check_for_update=True).parent
        for name in names[1:]:
            download_file(repository, name, revision=snapshot.name)
    except HubError as error:
        if not (fallback := _find_newest_snapshot(repository, names)):
            raise
        console.log_warning(f"Cannot update {repository} ({error}). Using the cached snapshot {fallback}")
        return fallback
    return snapshot


def _limit_timeouts() -> None:
    from huggingface_hub import constants

    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT_SECONDS)
    constants.HF_HUB_DOWNLOAD_TIMEOUT = min(constants.HF_HUB_DOWNLOAD_TIMEOUT, _MAX_TIMEOUT_SECONDS)


def _find_cached_file(repository: str, name: str, revision: str | None) -> Path | None:
    import huggingface_hub

    try:
        path = huggingface_hub.try_to_load_from_cache(repository, name, revision=revision)
    except (OSError, ValueError) as error:
        raise HubError(_describe_error(error)) from error
    return Path(path) if isinstance(path, str) else None


def _find_fallback_file(repository: str, name: str) -> Path | None:
    if path := _find_cached_file(repository, name, None):
        return path
    # An interrupted update leaves `main` pointing to a snapshot without the file.
    snapshot = _find_newest_snapshot(repository, [name])
    return snapshot / name if snapshot else None


def _find_newest_snapshot(repository: str, names: Sequence[str]) -> Path | None:
    """Return the most recently downloaded snapshot that has all the named files."""
    from huggingface_hub import constants, errors, file_download

    try:
        directory = Path(constants.HF_HUB_CACHE, file_download.repo_folder_name(repo_id=repository, repo_type="model"))
    except errors.HFValidationError:
        return None
    snapshots = (path for path in directory.glob("snapshots/*") if all((path / name).is_file() for name in names))
    # Snapshots share blobs, so the time of a download is that of the symbolic link.
    return max(snapshots, key=lambda path: max((path / name).lstat().st_mtime for name in names), default=None)


def _report_download_size(repository: str, name: str, revision: str | None, cached_path: Path | None) -> None:
    import huggingface_hub

    url = huggingface_hub.hf_hub_url(repository, name, revision=revision)
    metadata = huggingface_hub.get_hf_file_metadata(url, timeout=huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT)
    # Revisions share blobs, so a file that is the same in both is linked instead of downloaded.
    if cached_path and cached_path.is_symlink() and cached_path.readlink().name == metadata.etag:
        return
    console.log_info(
        f"Downloading {name} of {repository} from Hugging Face, once: {(metadata.size or 0) / 1e6:,.1f} MB."
    )


def _download_with_retries(repository: str, name: str, revision: str | None) -> Path:
    from huggingface_hub import errors, hf_hub_download

    delays = iter(_RETRY_DELAYS_SECONDS)
    while True:
        try:
            return Path(hf_hub_download(repository, name, revision=revision))
        except errors.HfHubHTTPError as error:
            # The library retries rate limits, connection errors and HEAD requests, but not a 5xx response to a GET.
            if error.response.status_code < 500 or (delay := next(delays, None)) is None:
                raise
            console.log_warning(
                f"Cannot download {name} of {repository} ({_describe_error(error)}). Retrying in {delay} s."
            )
            time.sleep(delay)


def _find_response(error: BaseException | None) -> Any:
    """Return the HTTP response of an exception or of its cause, or `None`."""
    responses = (getattr(candidate, "response", None) for candidate in (error, error and error.__cause__))
    return next((response for response in responses if response is not None), None)


def _describe_error(error: BaseException) -> str:
    if (response := _find_response(error)) is not None:
        return f"HTTP {response.status_code} {response.reason_phrase}"
    return getattr(error, "strerror", None) or type(error.__cause__ or error).__name__
