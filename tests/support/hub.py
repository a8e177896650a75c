"""A stand-in for the Hugging Face Hub."""

import hashlib
import json
import re
from contextlib import contextmanager
from types import SimpleNamespace
from uuid import uuid4

from huggingface_hub import constants, hf_api
from huggingface_hub.utils import _http

from engine_worker.checkpoints import hub
from tests.support.web_service import web_service

COMMIT = "c" * 40


class FakeHub:
    """It has `folder` as owner/tiny, and `others` by their names."""

    def __init__(self, folder):
        self.folder, self.others, self.commit = folder, {}, COMMIT
        self.requests, self.waits = [], []
        self.outage = None  # may answer a request instead

    def __call__(self, request):
        self.requests.append(request)
        if self.outage and (reply := self.outage(request)):
            return reply
        if request.path.endswith("/revision/absent"):
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        repository, rest = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+)(.*)", request.path).groups()
        if not (folder := ({"owner/tiny": self.folder} | self.others).get(repository)):
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        commit = (re.findall("[0-9a-f]{40}", rest) or [self.commit])[0]
        if request.path.startswith("/api/"):
            files = [{"rfilename": str(path.relative_to(folder))} for path in folder.rglob("*") if path.is_file()]
            return 200, {}, json.dumps({"id": repository, "sha": commit, "siblings": files}).encode()
        if not (path := folder / rest.split("/", 3)[3]).exists():
            return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, b""
        content = path.read_bytes()
        return 200, {"ETag": hashlib.sha1(content + commit.encode()).hexdigest(), "X-Repo-Commit": commit}, content


@contextmanager
def serving_hub(folder, caches, monkeypatch):
    """Points the real client at a `FakeHub`, with empty caches. Its waits are noted instead of waited."""
    with web_service(fake := FakeHub(folder)) as url:
        # Our listings are kept beside the compiled libraries, which all tests share.
        own = uuid4().hex
        monkeypatch.setattr(hub, "_listing", lambda name, commit, root: root / "hub" / own / name / commit)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(caches / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(hf_api.api, "endpoint", url)
        monkeypatch.setattr(_http, "time", SimpleNamespace(**vars(_http.time) | {"sleep": fake.waits.append}))
        yield fake
