"""A service on loopback, whose answers come from a function."""

import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler
from types import SimpleNamespace
from urllib.parse import parse_qsl, unquote, urlsplit

from tests.support.file_server import FileServer


@contextmanager
def web_service(answer):
    """Gives the URL. `answer(request)` returns the status, the headers and the body, or raises to hang up."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            url = urlsplit(self.path)
            parts = {"target": self.path, "path": unquote(url.path), "query": dict(parse_qsl(url.query))}
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            request = SimpleNamespace(method=self.command, headers=self.headers, body=body, **parts)
            with suppress(ConnectionError):
                status, headers, content = answer(request)
                self.send_response(status)
                for name, value in ({"Content-Length": len(content)} | headers).items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(b"" if self.command == "HEAD" else content)

        do_HEAD = do_POST = do_GET

        def log_message(self, *_):
            pass

    with FileServer("127.0.0.1") as server:
        server.RequestHandlerClass = Handler
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
