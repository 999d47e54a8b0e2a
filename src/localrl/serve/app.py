"""The HTTP server: its socket and its routes."""

import asyncio
import ipaddress
import json
import secrets
import socket
import threading
import time
from collections.abc import AsyncIterator
from typing import Any
from urllib.parse import urlsplit

import fastapi
import uvicorn
from fastapi.responses import JSONResponse, Response, StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from localrl import console
from localrl.errors import InputError
from localrl.serve import responses
from localrl.serve.answering import Listener
from localrl.serve.requests import Feedback, Request, RequestError, bad_request, checked, hung_up
from localrl.serve.service import ServedReply, Service, new_id

HEADER = "X-Conversation-Id"
_AT_ONCE = 256
Event = tuple[str, str] | ServedReply | RequestError
_SECONDS_TO_FINISH = 5


def build_app(service: Service, key: str | None) -> fastapi.FastAPI:
    slots, started = threading.Semaphore(_AT_ONCE), int(time.time())
    most = int(service.settings.max_request_mb * 2**20)

    async def admit(http: fastapi.Request) -> None:
        _admit(http, key)

    app = fastapi.FastAPI(openapi_url=None, dependencies=[fastapi.Depends(admit)])

    @app.exception_handler(RequestError)
    @app.exception_handler(HTTPException)
    async def refuse(http: fastapi.Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            problem = f"{error.detail}: {http.method} {http.url.path}. The base URL ends in /v1."
            error = RequestError(error.status_code, "unknown_url", problem)
        assert isinstance(error, RequestError)
        return JSONResponse(error.body(), error.status)

    def described(name: str) -> dict[str, Any]:
        return {"id": name, "object": "model", "created": started, "owned_by": "localrl"}

    @app.get("/v1/models")
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": list(map(described, service.router.names))})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        if name not in service.router.names:
            raise RequestError(404, "model_not_found", f"The models are {', '.join(service.router.names)}.", "model")
        return JSONResponse(described(name))

    @app.post("/v1/feedback")
    async def feedback(http: fastapi.Request) -> Response:
        said = checked(Feedback, await _body(http, most))
        id = await asyncio.to_thread(service.take, said)
        return JSONResponse({"object": "feedback", "id": id})

    @app.post("/v1/chat/completions")
    async def complete(http: fastapi.Request) -> Response:
        body = await _body(http, most)
        if HEADER in http.headers and isinstance(body, dict) and isinstance(own := body.get("metadata") or {}, dict):
            body["metadata"] = own | {"conversation": http.headers[HEADER]}
        request = checked(Request, body)
        if not slots.acquire(blocking=False):
            raise RequestError(429, "too_many_requests", f"{_AT_ONCE} requests are being answered. Try again shortly.")
        call = _Call(service, request, http, slots)
        first = await call.next_event()  # Until there is text, a failure can still have its status.
        if isinstance(first, RequestError):
            raise first
        if request.stream:
            return StreamingResponse(call.stream(first), media_type="text/event-stream")
        assert isinstance(first, ServedReply)
        return JSONResponse(responses.completion(first), headers={HEADER: first.conversation})

    return app


class _Call:
    """A reply that a thread is working on. It is told to stop when the client hangs up."""

    def __init__(self, service: Service, request: Request, http: fastapi.Request, slots: threading.Semaphore) -> None:
        self._events: asyncio.Queue[Event] = asyncio.Queue()
        self._loop, self._request, self._id = asyncio.get_running_loop(), request, new_id()
        self._models: list[str] = []
        send = (lambda name, text: self._put((name, text))) if request.stream else None
        self._listener = Listener(send, routed=self._models.append)
        self._watcher = asyncio.ensure_future(self._watch(http))
        # A daemon, as one that waits for an endpoint must not keep the process from ending.
        threading.Thread(target=self._work, args=(service, slots), daemon=True).start()

    async def next_event(self) -> Event:
        try:
            return await self._events.get()
        except asyncio.CancelledError:
            self._listener.gone.set()
            return RequestError(503, "shutting_down", "The server is shutting down.")

    async def stream(self, event: Event) -> AsyncIterator[str]:
        (model,) = self._models
        yield responses.event(responses.chunk(self._id, model, {"role": "assistant", "content": ""}))
        while isinstance(event, tuple):
            yield responses.event(responses.chunk(self._id, model, {event[0]: event[1]}))
            event = await self.next_event()
        if isinstance(event, RequestError):
            yield responses.event(event.body())
            return
        chunks = responses.last_chunks(event, bool(self._request.stream_options.get("include_usage")))
        yield "".join(map(responses.event, chunks)) + "data: [DONE]\n\n"

    async def _watch(self, http: fastapi.Request) -> None:
        """The server also says so once the response is complete."""
        try:
            while (await http.receive())["type"] != "http.disconnect":
                pass
        finally:
            self._listener.gone.set()

    def _work(self, service: Service, slots: threading.Semaphore) -> None:
        try:
            self._put(service.reply(self._request, self._listener, self._id))
        except RequestError as refusal:
            if refusal.status >= 500:
                console.warn(str(refusal))
            self._put(refusal)
        except Exception as error:  # A bug costs one request.
            console.say_traceback(type(error), error, error.__traceback__)
            problem = f"localrl failed with {type(error).__name__}. Its output has more."
            self._put(RequestError(500, "server_error", problem))
        finally:
            slots.release()

    def _put(self, event: Event) -> None:
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._events.put_nowait, event)


def _admit(http: fastapi.Request, key: str | None) -> None:
    """With no key, a web page must not get in through the user's browser, by its own origin or by a rebound name."""
    if key:
        scheme, _, given = http.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not secrets.compare_digest(given.strip().encode(), key.encode()):
            raise RequestError(401, "invalid_api_key", "The key is missing or wrong.")
        return
    addresses = [f"//{http.headers.get('host', 'localhost')}", *http.headers.getlist("origin")]
    try:
        is_local = all(is_loopback(urlsplit(address).hostname or "") for address in addresses)
    except ValueError:
        is_local = False
    if not is_local:
        problem = "With no key, only localhost is served. Start the server with --client-key-env."
        raise RequestError(403, "key_needed", problem)


async def _body(http: fastapi.Request, most: int) -> Any:
    data = bytearray()
    try:
        async for piece in http.stream():
            data += piece
            if len(data) > most:
                problem = f"The request is over {most / 2**20:g} MB (serve.max_request_mb)."
                raise RequestError(413, "request_too_large", problem)
        return json.loads(data, parse_constant=_refuse_constant)
    except ClientDisconnect:
        raise hung_up() from None
    except (ValueError, RecursionError):
        raise bad_request(None, "The body is not valid JSON.") from None


def _refuse_constant(name: str) -> None:
    raise ValueError(name)


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def bind(host: str, port: int, has_key: bool) -> socket.socket:
    """It comes before the model loads, so that a taken port is found at once."""
    if not has_key and not is_loopback(host):
        raise InputError(
            f"Others can reach {host or 'every address'}, so it needs a key. Name its variable with --client-key-env."
        )
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    # With the protocol named, asyncio sends small writes at once. Otherwise each reply waits 40 ms for an ACK.
    listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host, port))
        listener.listen(1024)
    except (OSError, OverflowError) as error:
        listener.close()
        raise InputError(f"Cannot listen on {host}:{port}: {error}. Try another --port.") from None
    return listener


def address_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"


def server_for(app: fastapi.FastAPI) -> uvicorn.Server:
    options: dict[str, Any] = {"log_level": "warning", "lifespan": "off", "ws": "none"}
    return uvicorn.Server(uvicorn.Config(app, timeout_graceful_shutdown=_SECONDS_TO_FINISH, **options))
