"""A loopback HTTP server. A request's key decides which episode it belongs to."""

import json
import secrets
import socket
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler
from queue import SimpleQueue
from socketserver import ThreadingTCPServer
from typing import Any

from localrl.envs.agent.exchange import MODEL, Exchange, Response, error_response
from localrl.envs.agent.program import Exit
from localrl.rows.row import LONGEST

_ENDED = error_response(401, "invalid_api_key", "This key belongs to no running episode. Use the one that was given.")


class Inbox:
    """What one episode's agent has sent: its requests, and at last how it exited."""

    def __init__(self) -> None:
        self.key = f"sk-{secrets.token_hex(24)}"
        self.events: SimpleQueue[Exchange | Exit] = SimpleQueue()
        self.refusal = ""
        """Why its latest request was refused, if it was."""
        self.is_misrouted = False
        """Whether that refusal was of its address, which no reply can have chosen."""
        self.survived = ""
        """Why an earlier request was refused, which the agent went on from."""
        self._lock = threading.Lock()
        self._waiting: set[Exchange] = set()
        self._is_closed = False

    def ask(self, exchange: Exchange) -> Response:
        """Blocks until the request is answered, or the episode has ended."""
        with self._lock:
            if self._is_closed:
                return _ENDED
            self.survived, self.refusal = self.survived or self.refusal, ""
            self._waiting.add(exchange)
            self.events.put(exchange)
        return exchange.response.result()

    def respond(self, exchange: Exchange, response: Response) -> None:
        with self._lock:
            if exchange in self._waiting:
                self._waiting.remove(exchange)
                exchange.response.set_result(response)

    def close(self) -> None:
        with self._lock:
            self._is_closed, waiting = True, list(self._waiting)
        for exchange in waiting:
            self.respond(exchange, _ENDED)


class Endpoint(ThreadingTCPServer):
    """Serves `/v1/chat/completions` on a free loopback port, to the keys in `inboxes` alone."""

    daemon_threads = True
    request_queue_size = socket.SOMAXCONN

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.base_url = f"http://127.0.0.1:{self.server_address[1]}/v1"
        self.inboxes: dict[str, Inbox] = {}
        threading.Thread(target=self.serve_forever, args=(0.1,), daemon=True).start()

    def close(self) -> None:
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    server: Endpoint
    disable_nagle_algorithm = True

    def handle(self) -> None:
        with suppress(ConnectionError):  # An agent is killed when its episode ends.
            super().handle()

    def do_POST(self) -> None:
        response = self._response()
        body = response.body.encode()
        self.send_response(response.status)
        self.send_header("Content-Type", response.content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_POST

    def log_message(self, format: str, *arguments: Any) -> None:
        return

    def _response(self) -> Response:
        length = self.headers.get("Content-Length", "")
        body = self.rfile.read(int(length)) if length.isdecimal() and int(length) <= LONGEST else None
        inbox = self.server.inboxes.get(self.headers.get("Authorization", "").removeprefix("Bearer ").strip())
        route = self.path.partition("?")[0].rstrip("/")
        if inbox is None:
            return _ENDED
        if route == "/v1/models":
            model = {"id": MODEL, "object": "model", "created": 0, "owned_by": MODEL}
            return Response(200, json.dumps({"object": "list", "data": [model]}))
        if route != "/v1/chat/completions":
            inbox.refusal = f"Only /v1/chat/completions is served, and not {route:.100}. Use the Chat Completions API."
            inbox.is_misrouted = True
            return error_response(404, "unknown_url", inbox.refusal)
        try:
            if body is None:
                raise ValueError(f"it needs a Content-Length of at most {LONGEST:,} bytes")
            exchange = Exchange(json.loads(body), self._has_hung_up)
        except (ValueError, RecursionError) as error:
            inbox.refusal, inbox.is_misrouted = f"A request was refused: {error}.", False
            return error_response(400, "invalid_value", inbox.refusal)
        return inbox.ask(exchange)

    def _has_hung_up(self) -> bool:
        try:
            return not self.connection.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
        except OSError as error:
            return not isinstance(error, BlockingIOError)
