"""Errors in the shape that OpenAI's clients read, or on its paths Anthropic's."""

from typing import Any

from starlette.responses import JSONResponse
from starlette.types import Scope

_MAX_MESSAGE = 500  # characters: a message may quote a value of any size
_ANTHROPIC_PATH = "/v1/messages"
_KINDS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_KINDS = _KINDS | {
    404: "not_found_error", 413: "request_too_large", 500: "api_error", 503: "overloaded_error",
}  # fmt: skip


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
        kind = _KINDS.get(self.status, "invalid_request_error")
        return {
            "error": {
                "message": str(self),
                "type": "server_error" if self.status >= 500 else kind,
                "param": self.param,
                "code": self.code,
            }
        }

    def anthropic_body(self) -> dict[str, Any]:
        """The same in Anthropic's protocol."""
        kind = _ANTHROPIC_KINDS.get(self.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": str(self)}}

    def response(self, scope: Scope) -> JSONResponse:
        """The whole response. Its headers tell a client whether to try again."""
        headers = {
            401: {"www-authenticate": "Bearer"},
            429: {"retry-after": "1"},
            500: {"x-should-retry": "false"},
            503: {"retry-after": "1"},
        }
        is_anthropic = scope.get("path", "").startswith(_ANTHROPIC_PATH)
        body = self.anthropic_body() if is_anthropic else self.body()
        return JSONResponse(body, self.status, headers.get(self.status))


def _printable(text: str) -> str:
    """Short, and without the lone surrogates that JSON can hold and UTF-8 cannot."""
    text = text[: _MAX_MESSAGE + 1].encode(errors="backslashreplace").decode()
    return text if len(text) <= _MAX_MESSAGE else text[:_MAX_MESSAGE] + "..."
