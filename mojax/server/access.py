"""Who may use the server: the holders of its keys, and no web page that was not invited."""

import hmac
import ipaddress
from collections.abc import Sequence

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from mojax.server.errors import ApiError
from mojax.server.server_options import ServerOptions, split_authority


def find_key(headers: Headers, keys: Sequence[str]) -> int:
    """Which of the keys a request bears, in OpenAI's header or in Anthropic's."""
    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    for given in bearer * (scheme.lower() == "bearer"), headers.get("x-api-key", ""):
        sent = given.strip().encode("latin-1")
        if any(matches := [hmac.compare_digest(sent, key.strip().encode()) for key in keys]):
            return matches.index(True)
    message = (
        "the API key is missing or wrong: send 'Authorization: Bearer KEY' or 'x-api-key: KEY'"
    )
    raise ApiError(401, message, code="invalid_api_key")


class BrowserGuard:
    """Refuses a foreign `Origin` or `Host` on every path, and gives allowed origins CORS replies.

    Any page can have a browser post to this machine, and can read the reply once its own DNS name
    points here. A key stops both, so with keys only the operator's lists are enforced. Beyond
    loopback we cannot know the server's names; but every POST of a page has an `Origin`.
    """

    def __init__(self, app: ASGIApp, options: ServerOptions, *, on_loopback: bool) -> None:
        origins, hosts = options.allowed_origins or [], options.allowed_hosts or []
        is_open = not options.api_key
        self._origins, self._hosts = set(origins), {*hosts, options.host.lower()}
        self._checks_origin = (is_open or bool(origins)) and "*" not in origins
        self._checks_host = ((is_open and on_loopback) or bool(hosts)) and "*" not in hosts
        self._app = app
        if origins:
            self._app = CORSMiddleware(
                app,
                allow_origins=origins,
                allow_methods=["*"],
                allow_headers=["*"],
                allow_private_network=True,
                expose_headers=["retry-after", "x-should-retry"],
            )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(Headers(scope=scope), scope["server"][0])
        await (refusal.response(scope) if refusal else self._app)(scope, receive, send)

    def _refusal(self, headers: Headers, address: str) -> ApiError | None:
        host = headers.get("host", "localhost")  # HTTP/1.0 needs none
        name, port = split_authority(host)
        if self._checks_host and not (_is_local(name) or name == address or name in self._hosts):
            message = f"the Host {host!r:.100} is not this server's: --allowed-hosts admits it"
            return ApiError(403, message, code="host_not_allowed")
        for origin in headers.getlist("origin") if self._checks_origin else ():
            # To equal the Host is not enough: a page whose name was rebound does that.
            its_name, its_port = split_authority(origin.removeprefix("http://"))
            is_own = _is_local(its_name) and _is_local(name) and its_port == port
            if not is_own and origin.lower() not in self._origins:
                message = f"the Origin {origin!r:.100} is foreign: --allowed-origins admits it"
                return ApiError(403, message, code="origin_not_allowed")
        return None


def _is_local(name: str) -> bool:
    try:
        address = ipaddress.ip_address(name)
    except ValueError:
        return name == "localhost"
    return address.is_loopback or address.is_unspecified
