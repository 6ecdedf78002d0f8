"""Who may use the server: under which names, from which pages, and with which key.

Any page in a user's browser can post a form to 127.0.0.1, which `Origin` gives away. It can also
point its own name at that address and then read the answers (DNS rebinding), which `Host` does.
"""

import hmac
import ipaddress
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection

SUBPROTOCOL = "speechlm"
_AUTHORITY = re.compile(r"(?:\[([0-9a-f:.]+)\]|([\w.-]+?)\.?)(?::(\d{1,5}))?", re.ASCII)
_REMEDY = "If it is yours, start the server with --allow-host and its name."


class Authority(NamedTuple):
    name: str
    port: int | None = None

    @classmethod
    def parse(cls, text: str) -> "Authority | None":
        """From `name`, `name:port` or `[IPv6]:port`."""
        if not (match := _AUTHORITY.fullmatch(text.lower())):
            return None
        return cls(match[1] or match[2], int(match[3]) if match[3] else None)


@dataclass(frozen=True, kw_only=True)
class Access:
    key: str | None = field(default=None, repr=False)
    beyond_loopback: bool = False
    own_names: Sequence[str] = ()
    """What the machine is called, besides `localhost`."""
    allowed: Sequence[Authority] = ()
    """Trusted as a `Host` and as an `Origin`; on any port, unless one is given."""

    def check(self, request: HTTPConnection) -> None:
        """Raises an HTTPException, from the headers alone."""
        asked_for = request.headers.get("host", "")
        host = Authority.parse(asked_for)
        if host is None or not (self._is_own(host.name) or self._is_allowed(host)):
            raise HTTPException(403, f"this server is not called {asked_for!r}. {_REMEDY}")
        is_page = request.scope.get("method") == "GET" and request.scope["path"] == "/"
        if (origin := request.headers.get("origin")) is not None:
            site = Authority.parse(origin.partition("://")[2])
            if site is None or not (site == host or self._is_allowed(site)):
                raise HTTPException(403, f"pages of {origin!r} may not use this server. {_REMEDY}")
        # An <img> or a <script> sends no Origin. Neither does a link, which may lead to the page.
        elif request.headers.get("sec-fetch-site") in ("cross-site", "same-site") and not is_page:
            raise HTTPException(403, "pages of other sites may not use this server.")
        if not is_page and request.scope["path"] != "/health" and not self.has_key(request):
            raise HTTPException(
                401,
                "the API key is missing or wrong. Send the server's key as "
                "`Authorization: Bearer KEY`; OpenAI's client takes it as `api_key`.",
                {"WWW-Authenticate": "Bearer"},
            )

    def has_key(self, request: HTTPConnection) -> bool:
        if self.key is None:
            return True
        # A browser cannot give a WebSocket headers, and an address would show the key in logs.
        offer = f"bearer.{self.key.encode().hex()}".encode()
        offers = request.scope.get("subprotocols", ())
        if any(hmac.compare_digest(one.encode(), offer) for one in offers):
            return True
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        matches = hmac.compare_digest(key.strip().encode(), self.key.encode())
        return matches and scheme.lower() == "bearer"

    def _is_own(self, name: str) -> bool:
        try:
            # Only a name can be rebound, and behind NAT the server cannot know its addresses.
            return ipaddress.ip_address(name).is_loopback or self.beyond_loopback
        except ValueError:
            return name == "localhost" or name in self.own_names

    def _is_allowed(self, site: Authority) -> bool:
        return site in self.allowed or Authority(site.name) in self.allowed
