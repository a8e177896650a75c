"""Object stores on loopback, with made-up credentials: moto's S3, and a stand-in for Google Cloud Storage."""

import json
import os
import re
from contextlib import contextmanager
from itertools import count

from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.test import Client

from tests.support.web_service import web_service

SECRET = "made-up-secret-7f3a"
_numbers = count()


class Store:
    scheme = None

    def __init__(self):
        self.bucket = f"models-{next(_numbers)}"
        self.address = f"{self.scheme}://{self.bucket}/my model"
        self.requests, self.downloads = [], []
        self.outage = None  # given a request and its reply, may give another

    def __call__(self, request):
        self.requests.append(request)
        reply = self.answer(request)
        if name := self.downloaded(request):
            self.downloads.append(name.removeprefix("my model/"))
        return (self.outage and self.outage(request, reply)) or reply

    def upload(self, folder, prefix="my model"):
        for path in folder.rglob("*"):
            if path.is_file():
                self.put(f"{prefix}/{path.relative_to(folder)}", path.read_bytes())


class S3(Store):
    scheme = "s3"
    _moto = DomainDispatcherApplication(create_backend_app)

    def __init__(self):
        super().__init__()
        self._ask("PUT", f"/{self.bucket}")

    def environment(self, url, folder):
        keys = {"AWS_ACCESS_KEY_ID": "made-up-key", "AWS_SECRET_ACCESS_KEY": SECRET}
        return keys | {"AWS_ENDPOINT_URL": url, "AWS_DEFAULT_REGION": "us-east-1"}

    def put(self, key, content):
        assert self._ask("PUT", f"/{self.bucket}/{key}", data=content).status_code == 200

    def answer(self, request):
        reply = self._ask(request.method, request.target, dict(request.headers))
        return reply.status_code, dict(reply.headers), reply.data

    def downloaded(self, request):
        return request.method == "GET" and request.path.partition(f"{self.bucket}/")[2]

    def _ask(self, method, target, headers=None, **options):
        signed = {"Authorization": "AWS4-HMAC-SHA256 Credential=made-up-key/20260101/us-east-1/s3/aws4_request"}
        return Client(self._moto).open(target, method=method, headers=signed if headers is None else headers, **options)


class Gcs(Store):
    """The parts of the JSON API that reading needs. It wants the token that it gives for the made-up user."""

    scheme = "gs"

    def __init__(self):
        super().__init__()
        self._objects = {}

    def environment(self, url, folder):
        user = {"type": "authorized_user", "client_id": "made-up", "client_secret": SECRET, "refresh_token": SECRET}
        (path := folder / "user.json").write_text(json.dumps(user | {"token_uri": f"{url}/token"}))
        return {"STORAGE_EMULATOR_HOST": url, "GOOGLE_APPLICATION_CREDENTIALS": str(path)}

    def put(self, key, content):
        self._objects[key] = content, next(_numbers) + 1

    def answer(self, request):
        if request.path == "/token":
            return _json(200, {"access_token": "granted", "token_type": "Bearer", "expires_in": 3600})
        if request.headers["Authorization"] != "Bearer granted":
            return _json(401, {"error": {"message": "Anonymous caller"}})
        bucket, key = re.search("/b/([^/]+)(?:/o/?(.*))?", request.path).groups()
        if bucket != self.bucket or (key and key not in self._objects):
            return _json(404, {"error": {"message": "Not found"}})
        if not key:
            prefix = request.query.get("prefix", "")
            names = [name for name in sorted(self._objects) if name.startswith(prefix)]
            is_deep = "delimiter" not in request.query
            items = [self._describe(name) for name in names if is_deep or "/" not in name.removeprefix(prefix)]
            return _json(200, {"name": bucket, "items": items})
        if not self.downloaded(request):
            return _json(200, self._describe(key))
        content, generation = self._objects[key]
        if int(request.query.get("generation", generation)) != generation:
            return _json(404, {"error": {"message": "No such generation"}})
        first, last = re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers.get("Range", "bytes=0-")).groups()
        part = content[int(first) : int(last or len(content)) + 1]
        span = f"bytes {first}-{int(first) + len(part) - 1}/{len(content)}"
        return (
            206 if "Range" in request.headers else 200,
            {"Content-Range": span, "x-goog-generation": generation},
            part,
        )

    def downloaded(self, request):
        return request.query.get("alt") == "media" and request.path.partition("/o/")[2]

    def _describe(self, key):
        content, generation = self._objects[key]
        time = f"2026-01-01T00:00:00.{generation:06}Z"
        numbers = {"size": str(len(content)), "generation": str(generation)}
        return {"bucket": self.bucket, "name": key, "timeCreated": time, "updated": time} | numbers


def _json(status, content):
    return status, {"Content-Type": "application/json"}, json.dumps(content).encode()


@contextmanager
def serving_store(kind, folder, monkeypatch):
    """The environment names this store alone: no real credentials, and no cloud's metadata service."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "GOOGLE_", "CLOUD_STORAGE_"))]:
        monkeypatch.delenv(name)
    with web_service(store := kind()) as url:
        no_files = {"AWS_SHARED_CREDENTIALS_FILE": os.devnull, "AWS_CONFIG_FILE": os.devnull}
        no_metadata = {"AWS_EC2_METADATA_DISABLED": "true", "GCE_METADATA_ROOT": url.removeprefix("http://")}
        store.settings = no_files | no_metadata | store.environment(url, folder)
        for name, value in store.settings.items():
            monkeypatch.setenv(name, value)
        yield store
