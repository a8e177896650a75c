"""Downloads from the Hugging Face Hub, into its usual cache."""

import json
import logging
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from pathlib import Path

import httpx2
from huggingface_hub import constants, get_session, hf_hub_download, model_info, resolve_revision
from huggingface_hub import errors as hub_errors
from huggingface_hub.file_download import repo_folder_name

from engine_worker.checkpoints.progress import DownloadProgress
from engine_worker.checkpoints.snapshot import Snapshot, names_in, remember
from engine_worker.errors import FixableError

logger = logging.getLogger(__name__)

HUB_TIMEOUT_S = 5
LOG_IN = "run `hf auth login` or set HF_TOKEN"
# The likely cause of each status, and its remedy.
STATUSES = {
    401: ("the token has probably expired or been revoked", f"{LOG_IN} anew; a public model needs no token"),
    403: (
        "the token probably may not read this repository, or a proxy blocks the download",
        "give the token read access, which a fine-grained one needs for gated repositories too, or check the proxy",
    ),
    429: ("this machine or account has reached its rate limit", f"wait a few minutes, or {LOG_IN} for a higher limit"),
}
_FAILURES = (httpx2.HTTPError, hub_errors.OfflineModeIsEnabled, hub_errors.LocalEntryNotFoundError)
_is_our_call = ContextVar("is_our_call", default=False)


class HubError(FixableError):
    """The Hub did not give what was asked for."""


@dataclass(frozen=True)
class HubSnapshot(Snapshot):
    """One commit of a repository."""

    repository: str

    def _download(self, name: str) -> None:
        if not name.endswith((".json", ".jinja")):
            logger.info("Downloading %s of %s", name, self.repository)
        try:
            with _asking_hub(self.repository, self.version, f"{name} of {self.repository}"):
                hf_hub_download(self.repository, name, revision=self.version, tqdm_class=DownloadProgress)
        except HubError as error:
            if isinstance(error.__cause__, hub_errors.RemoteEntryNotFoundError):
                raise FileNotFoundError(f"{self.repository} has no {name}") from error
            # The branch may have moved on from a commit that would still start.
            others = sorted(path.parent.name for path in self.folder.parent.glob(f"*/{name}"))
            also = f"; or set revision to a commit that is downloaded: {', '.join(others)}" if others else ""
            raise HubError(error.cause, error.remedy + also) from error


def open_repository(repository: str, revision: str | None, wanted: Collection[str], cache_root: Path) -> Snapshot:
    """Resolves the revision, and fetches the files that match `wanted`. Whatever the Hub says, a cached one opens."""
    cached = _cached(repository, revision, cache_root)
    is_listed = cached is not None and _listing(repository, str(cached.version), cache_root).exists()
    has_settings = cached is not None and _has_all(cached, wanted, is_listed)
    if cached and cached.version == revision and is_listed and has_settings:
        return cached
    current = None
    try:
        current = _current(repository, revision, cache_root)
        current.fetch(current.matching(wanted))
    except HubError as error:
        if not cached or not has_settings or (current and current.version == cached.version):
            raise
        level = logging.INFO if constants.HF_HUB_OFFLINE else logging.WARNING
        logger.log(level, "%s is used as downloaded, at commit %.8s, since %s", repository, cached.version, error.cause)
        if not is_listed:
            logger.warning("Taking it that its only settings are in %s", ", ".join(cached.matching(wanted)))
        return cached if constants.HF_HUB_OFFLINE or cached.version == revision else replace(cached, outage=error)
    if revision != current.version:  # only now, so that the branch never names a commit whose settings are missing
        remember(_storage(repository) / "refs" / (revision or constants.DEFAULT_REVISION), str(current.version))
    return current


def _current(repository: str, revision: str | None, cache_root: Path) -> HubSnapshot:
    with _asking_hub(repository, revision, repository):
        info = model_info(repository, revision=revision, timeout=HUB_TIMEOUT_S)
    names = [file.rfilename for file in info.siblings or []]
    commit = resolve_revision(repository, revision=str(info.sha), local_files_only=True).resolved  # checks its form
    remember(_listing(repository, commit, cache_root), json.dumps(names))
    return HubSnapshot(f"HF://{repository}", commit, _storage(repository) / "snapshots" / commit, names, repository)


def _cached(repository: str, revision: str | None, cache_root: Path) -> HubSnapshot | None:
    try:
        commit = resolve_revision(repository, revision=revision, local_files_only=True).resolved
    except hub_errors.RevisionResolutionError:
        return None
    folder, listing = _storage(repository) / "snapshots" / commit, _listing(repository, commit, cache_root)
    names = json.loads(listing.read_bytes()) if listing.exists() else names_in(folder)
    return HubSnapshot(f"HF://{repository}", commit, folder, names, repository)


def _has_all(snapshot: Snapshot, wanted: Collection[str], is_listed: bool) -> bool:
    """A repository of GGUF files has none of those wanted, which only its listing can tell."""
    names = snapshot.matching(wanted)
    return (is_listed or bool(names)) and all((snapshot.folder / name).exists() for name in names)


def _storage(repository: str) -> Path:
    root = Path(constants.HF_HUB_CACHE).expanduser().resolve()
    return root / repo_folder_name(repo_id=repository, repo_type="model")


def _listing(repository: str, commit: str, cache_root: Path) -> Path:
    """Our list of a commit's files. The Hub's cache cannot tell absent from not yet downloaded."""
    return cache_root / "hub" / repository / f"{commit}.json"


@contextmanager
def _asking_hub(repository: str, revision: str | None, subject: str) -> Iterator[None]:
    if _shorten_waits not in (hooks := get_session().event_hooks["response"]):
        hooks.append(_shorten_waits)
    outer = _is_our_call.set(True)
    try:
        yield
    except _FAILURES as error:
        # The client says "check your connection" of most failures, and keeps the real one as the cause.
        real = error.__cause__ if isinstance(error, hub_errors.LocalEntryNotFoundError) else None
        raise HubError(*_explain(real or error, repository, revision, subject)) from error
    except json.JSONDecodeError as error:
        cause = f"the answer for {subject} did not come from a Hub: it is not JSON"
        raise HubError(cause, "check HF_ENDPOINT, and any proxy or sign-in page") from error
    finally:
        _is_our_call.reset(outer)


def _shorten_waits(response: httpx2.Response) -> None:
    """Without these headers, the client's five retries take 23 s. With them, each may take five minutes."""
    if _is_our_call.get():
        for header in ("Retry-After", "RateLimit"):
            response.headers.pop(header, None)


def _explain(error: BaseException, repository: str, revision: str | None, subject: str) -> tuple[str, str]:
    """The cause and the remedy."""
    match error:
        case hub_errors.GatedRepoError():
            remedy = f"accept its terms on its page on the Hub, and then {LOG_IN}"
            return f"{repository} is gated, and this machine has no access to it", remedy
        case hub_errors.RepositoryNotFoundError():
            cause = f"{repository} is neither a folder on this machine nor a repository that the Hub shows"
            return cause, f"check the name; for a private repository, {LOG_IN}"
        case hub_errors.RevisionNotFoundError():
            return f"{repository} has no revision {revision!r}", "name a branch, a tag or a commit"
        case hub_errors.HfHubHTTPError(response=response):
            other = "it or a proxy is out of order", "try again later, or copy the model here and name its folder"
            likely, remedy = STATUSES.get(response.status_code, other)
            said = f" ({error.server_message[:200]!r})" if error.server_message else ""
            return f"the Hub answered {response.status_code}{said} for {subject}: {likely}", remedy
    cause = f"the Hub cannot be reached for {subject}: {error}"
    return cause, "connect to it, or copy the model here and name its folder"
