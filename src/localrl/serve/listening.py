"""The socket, and the server on it."""

import ipaddress
import socket
from typing import Any

from localrl.errors import InputError

_SECONDS_TO_FINISH = 5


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


def server_for(app: Any) -> Any:
    import uvicorn

    options: dict[str, Any] = {"log_level": "warning", "lifespan": "off", "ws": "none"}
    return uvicorn.Server(uvicorn.Config(app, timeout_graceful_shutdown=_SECONDS_TO_FINISH, **options))
