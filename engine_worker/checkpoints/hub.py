"""Downloads from the Hugging Face Hub, into its usual cache."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx2
from huggingface_hub import errors as hub_errors
from huggingface_hub import hf_hub_download, model_info, resolve_revision, try_to_load_from_cache

from engine_worker.checkpoints.progress import DownloadProgress
from engine_worker.errors import FixableError

logger = logging.getLogger(__name__)

HUB_TIMEOUT_S = 5


@dataclass(frozen=True)
class HubRevision:
    """One commit of a repository."""

    repository: str
    commit: str

    def download(self, name: str) -> None:
        """Makes no network request if the file is cached."""
        try:
            with _fixable_errors(self.repository, self.commit):
                hf_hub_download(self.repository, name, revision=self.commit, tqdm_class=DownloadProgress)
        except hub_errors.RemoteEntryNotFoundError as error:
            raise FileNotFoundError(f"{self.repository} has no {name}") from error

    def folder_of(self, names: list[str]) -> Path | None:
        """The snapshot's folder, if any of these files is cached."""
        found = (try_to_load_from_cache(self.repository, name, revision=self.commit) for name in names)
        return next((Path(path).parent for path in found if isinstance(path, str)), None)

    def has_locally(self, name: str) -> bool:
        return self.folder_of([name]) is not None


def fetch_revision(repository: str, revision: str | None, wanted: list[str], cache_root: Path) -> HubRevision:
    """Resolves the revision, and downloads those of the wanted files that the repository has."""
    if revision and _is_complete(pinned := HubRevision(repository, revision), cache_root):
        return pinned
    try:
        # `resolve_revision` has no timeout, so this call goes first and finds out whether the Hub is reachable.
        with _fixable_errors(repository, revision):
            files = model_info(repository, revision=revision, timeout=HUB_TIMEOUT_S).siblings or []
    except (httpx2.TransportError, hub_errors.OfflineModeIsEnabled, hub_errors.HfHubHTTPError) as error:
        status = error.response.status_code if isinstance(error, hub_errors.HfHubHTTPError) else None
        if status is not None and status < 500 and status != 429:
            raise
        return _cached_revision(repository, revision, wanted, cache_root, error)
    hub_revision = HubRevision(repository, resolve_revision(repository, revision=revision).resolved)
    names = [file.rfilename for file in files if file.rfilename in wanted]
    for name in names:
        hub_revision.download(name)
    with suppress(OSError):  # the cache may be read-only, and the list only saves asking the Hub again
        _file_list(hub_revision, cache_root).parent.mkdir(parents=True, exist_ok=True)
        _file_list(hub_revision, cache_root).write_text(" ".join(names))
    return hub_revision


@contextmanager
def _fixable_errors(repository: str, revision: str | None) -> Iterator[None]:
    log_in = "run `hf auth login` or set HF_TOKEN"
    try:
        yield
    except hub_errors.GatedRepoError as error:
        remedy = f"accept its terms on its page on the Hub, and then {log_in}"
        raise FixableError(f"{repository} is gated, and this machine has no access to it", remedy) from error
    except hub_errors.RepositoryNotFoundError as error:
        cause = f"{repository} is neither a folder on this machine nor a repository that the Hub shows"
        raise FixableError(cause, f"check the name; for a private repository, {log_in}") from error
    except hub_errors.RevisionNotFoundError as error:
        raise FixableError(f"{repository} has no revision {revision!r}", "name a branch, a tag or a commit") from error


def _cached_revision(
    repository: str, revision: str | None, wanted: list[str], cache_root: Path, cause: Exception
) -> HubRevision:
    problem = f"{repository} is not downloaded, and the Hub cannot be reached: {cause}"
    unreachable = FixableError(problem, "connect to it, or copy the model here and name its folder")
    try:
        commit = resolve_revision(repository, revision=revision, local_files_only=True).resolved
    except hub_errors.RevisionResolutionError:
        raise unreachable from cause
    if (hub_revision := HubRevision(repository, commit)).folder_of(wanted) is None:
        raise unreachable from cause
    logger.info("The Hub cannot be reached, so %s is used as downloaded, at commit %s", repository, commit[:8])
    if not _is_complete(hub_revision, cache_root):
        logger.warning(
            "Taking it that its only settings are in %s", ", ".join(filter(hub_revision.has_locally, wanted))
        )
    return hub_revision


def _file_list(hub_revision: HubRevision, cache_root: Path) -> Path:
    """Our list of the wanted files that a commit has. The Hub's cache cannot tell absent from not yet downloaded."""
    return cache_root / "hub" / hub_revision.repository / f"{hub_revision.commit}.txt"


def _is_complete(hub_revision: HubRevision, cache_root: Path) -> bool:
    path = _file_list(hub_revision, cache_root)
    names = path.read_text().split() if path.exists() else []
    return bool(names) and all(map(hub_revision.has_locally, names))
