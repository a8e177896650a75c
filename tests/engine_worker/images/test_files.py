"""Data URLs, and fetching from servers that these tests start on loopback."""

import asyncio
import base64
import gzip
import time
import tracemalloc
from urllib.parse import quote

import pytest

from engine_worker.errors import RequestError
from engine_worker.images.files import MAX_REDIRECTS, ImageFiles
from engine_worker.images.settings import ImageSettings
from tests.support.file_server import file_server
from tests.support.image_files import data_url

FILE = bytes(range(256))


@pytest.fixture
def web():
    with file_server() as server:
        yield server


@pytest.fixture
def forbidden():
    with file_server("127.0.0.2") as server:
        yield server
        assert server.connections == 0


def get(*urls, **settings):
    files = ImageFiles(urls, ImageSettings(**{"allowed_image_networks": ["127.0.0.1"]} | settings))
    asyncio.run(files.fetch())
    return files.read()


def refused(cause, *urls, **settings):
    with pytest.raises(RequestError, match=cause):
        get(*urls, **settings)


def test_data_urls_as_people_write_them():
    plain = base64.b64encode(FILE).decode()
    wrapped, url_safe = base64.encodebytes(FILE).decode(), base64.urlsafe_b64encode(FILE).decode()
    urls = [f"data:image/png;base64,{text}" for text in (plain, wrapped, url_safe, plain.rstrip("="), quote(wrapped))]
    urls += [f"data:;base64, {plain}", f"DATA:application/octet-stream;name=a.png;BASE64,{plain}"]
    assert get(*urls) == [FILE] * len(urls)


@pytest.mark.parametrize("text", ["b'AAAA'", "AAAAA", "AA==AAAA", "AAA\N{BULLET}", "data:image/png;base64,AAAA"])
def test_bad_base64(text):
    refused("Image 2 .*not valid base64", data_url(FILE), f"data:image/png;base64,{text}")


def test_other_kinds_of_url():
    for url in (__file__, f"file://{__file__}", "ftp://127.0.0.1/", "AAAA", ""):
        refused("must begin with http://", url)
    refused("must begin like", "data:image/png,AAAA")
    for url in ("http://", "http://[::1", "http://127.0.0.1:99999/"):
        refused("not valid", url)


def test_files_come_in_order_and_each_url_is_fetched_once(web):
    first, second = web.offer(b"1"), web.offer(gzip.compress(b"2"), Content_Encoding="gzip")
    assert get(first, data_url(FILE), second, first) == [b"1", FILE, b"2", b"1"]
    assert len(web.requests) == 2


def test_loopback_is_refused_however_it_is_written(web):
    url = web.offer(FILE)
    for host in ("127.0.0.1", "localhost", "[::ffff:127.0.0.1]", "127.1", "2130706433", "user@127.0.0.1"):
        refused("not public|not valid", url.replace("127.0.0.1", host), allowed_image_networks=[])
    refused("fetches no images", url, image_fetch_timeout_s=0)
    assert web.connections == 0
    assert get(url.replace("127.0.0.1", "localhost")) == [FILE]


def test_redirects_are_counted_and_guarded(web, forbidden):
    url = web.offer(FILE)
    for _ in range(MAX_REDIRECTS):
        url = web.offer(status=302, Location=url, Set_Cookie="a=b")
    assert get(url.replace("127.0.0.1", "localhost")) == [FILE]
    assert not any("Cookie" in headers for headers in web.requests)
    refused("redirects more than", web.offer(status=301, Location=url))
    refused("not public", web.offer(status=307, Location=forbidden.offer(FILE)))
    refused("redirects to something other", web.offer(status=302, Location=f"file://{__file__}"))


def test_the_operators_proxy_and_passwords_are_not_used(web, monkeypatch, tmp_path):
    (tmp_path / "netrc").write_text("default login operator password secret\n")
    with file_server() as proxy:
        for name, value in (("NETRC", tmp_path / "netrc"), ("http_proxy", proxy.offer()), ("no_proxy", "")):
            monkeypatch.setenv(name, str(value))
        assert get(web.offer(FILE)) == [FILE]
    assert proxy.connections == 0 and "Authorization" not in web.requests[0]


def test_failures_are_named(web):
    refused("status 404", web.offer(FILE, 404))
    refused("cut short", web.offer(FILE, Content_Length="1000"))
    refused("broken", web.offer(FILE, Content_Encoding="gzip"))
    refused("TLS", web.offer(FILE).replace("http:", "https:"))


def test_the_time_limit_is_for_the_whole_download(web):
    drip = (time.sleep(0.02) or b"x" for _ in range(500))
    refused("Image 2 .*within 0.5 s", data_url(FILE), web.offer(drip), image_fetch_timeout_s=0.5)


def test_the_byte_limit_is_for_all_files_together(web):
    urls = web.offer(FILE), data_url(FILE), web.offer(FILE)
    assert get(*urls, max_image_bytes=3 * len(FILE)) == [FILE] * 3
    refused("max_image_bytes", *urls, max_image_bytes=3 * len(FILE) - 1)
    refused("max_image_bytes", *[urls[0]] * 3, max_image_bytes=3 * len(FILE) - 1)
    refused("max_image_bytes", web.offer(Content_Length=str(2**40)))


def test_a_compressed_flood_is_not_unpacked(web):
    url = web.offer(gzip.compress(bytes(2**26)), Content_Encoding="gzip")
    tracemalloc.start()
    try:
        refused("max_image_bytes", url, max_image_bytes=2**20)
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()
