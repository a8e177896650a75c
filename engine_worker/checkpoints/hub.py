"""Downloads from the Hugging Face Hub, into its usual cache."""

import logging
from dataclasses import dataclass
from pathlib import Path

import httpx2
import huggingface_hub
from huggingface_hub.errors import (
    HfHubHTTPError,
    LocalEntryNotFoundError,
    OfflineModeIsEnabled,
    RevisionResolutionError,
)

from engine_worker.checkpoints.progress import DownloadProgress

logger = logging.getLogger(__name__)

HUB_TIMEOUT_S = 5


@dataclass(frozen=True)
class Snapshot:
    """One commit of a repository."""

    repository: str
    commit: str

    def download(self, name: str, *, offline: bool = False) -> Path:
        """Asks nothing of the Hub if the file is here."""
        path = huggingface_hub.hf_hub_download(
            self.repository, name, revision=self.commit, local_files_only=offline, tqdm_class=DownloadProgress
        )
        return Path(path)

    def has_locally(self, name: str) -> bool:
        return isinstance(huggingface_hub.try_to_load_from_cache(self.repository, name, revision=self.commit), str)


def fetch_snapshot(repository: str, revision: str | None, wanted: list[str], cache_root: Path) -> Snapshot:
    """Resolves the revision, and downloads those of the wanted files that the repository has."""
    if revision and _is_complete(pinned := Snapshot(repository, revision), cache_root):
        return pinned
    try:
        # The client's own way to resolve a revision has no timeout, so it goes second.
        files = huggingface_hub.model_info(repository, revision=revision, timeout=HUB_TIMEOUT_S).siblings or []
    except (httpx2.TransportError, OfflineModeIsEnabled, HfHubHTTPError) as error:
        if isinstance(error, HfHubHTTPError) and (status := error.response.status_code) < 500 and status != 429:
            raise
        return _cached_snapshot(repository, revision, wanted, cache_root, error)
    snapshot = Snapshot(repository, huggingface_hub.resolve_revision(repository, revision=revision).resolved)
    names = [file.rfilename for file in files if file.rfilename in wanted]
    for name in names:
        snapshot.download(name)
    _file_list(snapshot, cache_root).parent.mkdir(parents=True, exist_ok=True)
    _file_list(snapshot, cache_root).write_text(" ".join(names))
    return snapshot


def _cached_snapshot(
    repository: str, revision: str | None, wanted: list[str], cache_root: Path, cause: Exception
) -> Snapshot:
    try:
        commit = huggingface_hub.resolve_revision(repository, revision=revision, local_files_only=True).resolved
        snapshot = Snapshot(repository, commit)
        snapshot.download(wanted[0], offline=True)
    except (RevisionResolutionError, LocalEntryNotFoundError):
        raise ConnectionError(f"{repository} is not downloaded, and the Hub cannot be reached: {cause}") from cause
    logger.info("The Hub cannot be reached, so %s is used as downloaded, at commit %s", repository, commit[:8])
    if not _is_complete(snapshot, cache_root):
        absent = [name for name in wanted if not snapshot.has_locally(name)]
        logger.warning("Taking it that the model has no %s", ", ".join(absent) or "other files")
    return snapshot


def _file_list(snapshot: Snapshot, cache_root: Path) -> Path:
    """Says which wanted files a commit has. The Hub's cache cannot tell a missing file from one not yet fetched."""
    return cache_root / "hub" / snapshot.repository / f"{snapshot.commit}.txt"


def _is_complete(snapshot: Snapshot, cache_root: Path) -> bool:
    path = _file_list(snapshot, cache_root)
    names = path.read_text().split() if path.exists() else []
    return bool(names) and all(map(snapshot.has_locally, names))
