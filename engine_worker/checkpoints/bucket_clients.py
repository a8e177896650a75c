"""Arrow's clients for S3 and Google Cloud Storage. Each finds its credentials as its cloud's own tools do."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta
from typing import Any
from urllib.parse import urlsplit

PIECE_BYTES = 2**24
CONNECTIONS = 8
S3_ATTEMPTS = 5
GCS_RETRY_S = 20
CONNECT_TIMEOUT_S = 5
STALL_TIMEOUT_S = 30
ENDPOINT_VARIABLES = {"s3": ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"), "gs": ("STORAGE_EMULATOR_HOST",)}
CREDENTIALS = {
    "s3": "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, AWS_PROFILE or a role",
    "gs": "GOOGLE_APPLICATION_CREDENTIALS or a service account",
}

Client = Any  # a pyarrow.fs.FileSystem


def endpoint(scheme: str) -> str | None:
    return next(filter(None, map(os.environ.get, ENDPOINT_VARIABLES[scheme])), None)


def connect(scheme: str, bucket: str) -> Client:
    from pyarrow import fs  # slow to import, and most models are not in a bucket

    options: dict[str, Any] = {}
    if url := endpoint(scheme):
        parts = urlsplit(url if "://" in url else f"{'https' if scheme == 's3' else 'http'}://{url}")
        options = {"scheme": parts.scheme, "endpoint_override": parts.netloc + parts.path.rstrip("/")}
    if scheme == "gs":
        anonymous = bool(url) and "GOOGLE_APPLICATION_CREDENTIALS" not in os.environ
        return fs.GcsFileSystem(anonymous=anonymous, retry_time_limit=timedelta(seconds=GCS_RETRY_S), **options)
    if not url:
        with suppress(OSError):  # the environment's region is then tried, and any error comes from that
            options["region"] = fs.resolve_s3_region(bucket)
    retries = fs.AwsStandardS3RetryStrategy(max_attempts=S3_ATTEMPTS)
    timeouts = {"connect_timeout": CONNECT_TIMEOUT_S, "request_timeout": STALL_TIMEOUT_S}
    return fs.S3FileSystem(retry_strategy=retries, **timeouts, **options)


def list_files(client: Client, folder: str, recursive: bool = False) -> list[str]:
    """The paths of the objects in a folder."""
    from pyarrow import fs

    selector = fs.FileSelector(folder, allow_not_found=True, recursive=recursive)
    return [each.path for each in client.get_file_info(selector) if each.is_file]


def size_and_tag(client: Client, path: str) -> tuple[int, str]:
    """The tag changes with the content. Raises `FileNotFoundError` if there is no such object."""
    if client.type_name == "s3":  # its times are in whole seconds
        with client.open_input_file(path) as file:
            return file.size(), file.metadata()["ETag"].decode()
    # Arrow would begin a download to give the generation.
    if not (info := client.get_file_info(path)).is_file:
        raise FileNotFoundError(path)
    return info.size, str(info.mtime_ns)


def read_pieces(client: Client, path: str) -> Iterator[bytes]:
    """An object's content, in order. The client tries again where a request fails or is cut short."""
    if client.type_name != "s3":  # Arrow would hold the GIL while it waits for a range
        with client.open_input_stream(path, compression=None) as stream:
            yield from iter(lambda: stream.read(PIECE_BYTES), b"")
        return
    with client.open_input_file(path) as file, ThreadPoolExecutor(CONNECTIONS) as pool:
        starts = range(0, file.size(), PIECE_BYTES)
        for first in range(0, len(starts), CONNECTIONS):  # in rounds, so that a slow disk does not fill the memory
            yield from pool.map(lambda start: file.read_at(PIECE_BYTES, start), starts[first : first + CONNECTIONS])
