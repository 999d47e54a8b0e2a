"""Why a request gets no reply."""

from typing import Any

NO_VALID_CALL = "no_valid_call"
"""The model's mistake, unlike other failures."""


class RequestError(Exception):
    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param

    def body(self) -> dict[str, Any]:
        """In OpenAI's form."""
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


def bad_request(param: str | None, message: str) -> RequestError:
    return RequestError(400, "invalid_value", message, param)


def hung_up() -> RequestError:
    return RequestError(499, "client_closed_request", "The client hung up.")
