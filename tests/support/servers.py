"""Servers of the tests' own, on free loopback ports."""

import json
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def completion(text):
    return 200, {"choices": [{"message": {"role": "assistant", "content": text}, "finish_reason": "stop"}]}


@contextmanager
def mock_server(answer, port=0, headers_seen=None):
    """`answer(path, body)` returns a status, then bytes, an iterator of events or what to send as JSON, and headers.

    The headers of each request are appended to `headers_seen`.
    """

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if headers_seen is not None:
                headers_seen.append(self.headers)
            status, content, *headers = answer(self.path, self.rfile.read(int(self.headers["Content-Length"] or 0)))
            if isinstance(content, Iterator):
                self.stream(status, content)
                return
            body = content if isinstance(content, bytes) else json.dumps(content).encode()
            self.send_response(status)
            for name, value in dict(*headers).items():
                self.send_header(name, value)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else body)

        def stream(self, status, events):
            self.send_response(status)
            self.send_header("Content-Type", "text/event-stream")
            self.end_headers()
            with suppress(ConnectionError):
                for event in events:
                    self.wfile.write(event)

        do_POST = do_HEAD = do_GET

        def log_message(self, *arguments):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

    with Server(("127.0.0.1", port), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:  # Or else the thread spins on a closed socket for the rest of the session.
            server.shutdown()
