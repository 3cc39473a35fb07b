"""Errors in the shape that OpenAI's clients read."""

from typing import Any

from starlette.responses import JSONResponse

_MAX_MESSAGE = 500  # characters: a message may quote a value of any size


class ApiError(Exception):
    """A refusal or a failure, with its HTTP status. `param` is the field at fault."""

    def __init__(
        self, status: int, message: str, *, code: str | None = None, param: str | None = None
    ) -> None:
        super().__init__(_printable(message))
        self.status = status
        self.code = code
        self.param = param and _printable(param)

    def body(self) -> dict[str, Any]:
        """The JSON of a response, or of a stream's last event."""
        kinds = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
        kind = kinds.get(self.status, "invalid_request_error")
        return {
            "error": {
                "message": str(self),
                "type": "server_error" if self.status >= 500 else kind,
                "param": self.param,
                "code": self.code,
            }
        }

    def response(self) -> JSONResponse:
        """The whole response. Its headers tell a client whether to try again."""
        headers = {
            401: {"www-authenticate": "Bearer"},
            429: {"retry-after": "1"},
            500: {"x-should-retry": "false"},
            503: {"retry-after": "1"},
        }
        return JSONResponse(self.body(), self.status, headers.get(self.status))


def _printable(text: str) -> str:
    """Short, and without the lone surrogates that JSON can hold and UTF-8 cannot."""
    text = text[: _MAX_MESSAGE + 1].encode(errors="backslashreplace").decode()
    return text if len(text) <= _MAX_MESSAGE else text[:_MAX_MESSAGE] + "..."
