"""moto's S3 server behind a proxy that can fail one request in ten."""

import http.client
import itertools
import logging
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from moto.server import create_backend_app
from werkzeug.serving import make_server

FAULTS = ("503 SlowDown", "500 InternalError", "429 TooManyRequests", "no reply", "lost reply")
_OF_A_CONNECTION = ("connection", "transfer-encoding", "content-length")


class Proxy(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Forward)
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self.moto = make_server("127.0.0.1", 0, create_backend_app("s3"), threaded=True)
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.is_failing, self.failed, self.requests = False, Counter(), []
        self._numbers = itertools.count(1)
        for server in (self, self.moto):
            threading.Thread(target=server.serve_forever, daemon=True).start()

    def next_fault(self):
        round, place = divmod(next(self._numbers), 10)
        if self.is_failing and not place:
            self.failed[fault := FAULTS[round % len(FAULTS)]] += 1
            return fault
        return None

    def handle_error(self, request, address):
        """Killed workers break their connections."""


class _Forward(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_GET(self):
        body, fault = self.rfile.read(int(self.headers["content-length"] or 0)), None
        self.server.requests.append((self.command, self.path))
        if (fault := self.server.next_fault()) and fault[0].isdigit():
            error = f"<Error><Code>{fault[4:]}</Code></Error>".encode()
            return self._reply(int(fault[:3]), [], error, len(error))
        if fault != "no reply":
            moto = http.client.HTTPConnection("127.0.0.1", self.server.moto.server_port)
            moto.request(self.command, self.path, body, dict(self.headers))
            reply = moto.getresponse()
            content = reply.read()
            moto.close()
            if not fault:
                length = reply.getheader("content-length", len(content))
                return self._reply(reply.status, reply.getheaders(), content, length)
        self.close_connection = True
        return None

    do_PUT = do_POST = do_HEAD = do_DELETE = do_GET

    def _reply(self, status, headers, content, length):
        self.send_response_only(status)
        for name, value in headers:
            if name.lower() not in _OF_A_CONNECTION:
                self.send_header(name, value)
        self.send_header("content-length", str(length))
        self.end_headers()
        self.wfile.write(content * (self.command != "HEAD"))

    def log_message(self, *_):
        pass
