"""A web server on loopback, whose answers a test writes."""

import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class FileServer(ThreadingHTTPServer):
    def __init__(self, host):
        super().__init__((host, 0), _Handler)
        self.answers, self.requests, self.connections = {}, [], 0

    def offer(self, body=b"", status=200, **headers):
        """Gives the URL. `body` may be an iterable, which is sent as it comes."""
        self.answers[path := f"/{len(self.answers)}"] = body, status, headers
        return f"http://{self.server_address[0]}:{self.server_port}{path}"

    def verify_request(self, *_):
        self.connections += 1
        return True

    def server_bind(self):
        self.socket.bind(self.server_address)  # without the look-up of its own name
        self.server_port = self.socket.getsockname()[1]


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.headers)
        body, status, headers = self.server.answers[self.path]
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        with suppress(ConnectionError):
            self.wfile.writelines([body] if isinstance(body, bytes) else body)

    def log_message(self, *_):
        pass


@contextmanager
def file_server(host="127.0.0.1"):
    with FileServer(host) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
