"""`Access`: who may call the server, and whose prefixes a call may reuse."""

import contextlib
import dataclasses
import ipaddress
import secrets
from collections.abc import Collection
from urllib.parse import urlsplit

from fastapi import HTTPException, Request


@dataclasses.dataclass(frozen=True)
class Access:
    """Any web page can make a browser call any address, so only those that are named are served.

    Attributes:
        keys: The API keys. Without any, none is needed.
        origins: The web pages that may call.
        hosts: The names under which the server is reached, besides those of loopback.
        is_on_loopback: Whether it listens only there.
    """

    keys: Collection[str]
    origins: Collection[str]
    hosts: Collection[str]
    is_on_loopback: bool

    async def check_site(self, http: Request) -> None:
        host = http.headers.get("host", "localhost")
        for origin in http.headers.getlist("origin"):
            is_own = origin == f"http://{host}" and self._is_our_name(host)
            if not is_own and origin not in self.origins:
                message = f"Web pages from {origin:.100} may not call this server."
                raise HTTPException(403, f"{message} To let them, start it with --allow-origin.")
        # A page can point its own name at 127.0.0.1, and then needs no Origin to read a reply.
        if self.is_on_loopback and not self.keys and not self._is_our_name(host):
            message = f"This server does not answer to the name {host:.100}."
            raise HTTPException(403, f"{message} Start it with --allow-host, or with --api-key.")

    async def check_key(self, http: Request) -> None:
        given = _bearer_token(http).encode("latin-1")
        matches = [secrets.compare_digest(given, key.encode()) for key in self.keys]
        if matches and not any(matches):
            message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
            raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})

    def _is_our_name(self, host: str) -> bool:
        with contextlib.suppress(ValueError):
            name = _name_in(host)
            is_listed = name in ("localhost", *map(_name_in, self.hosts))
            return is_listed or ipaddress.ip_address(name).is_loopback
        return False


def client_of(http: Request) -> list[str]:
    """What tells one client from another. A forged header only divides its sender's own calls."""
    forwarded = [http.headers.getlist(name) for name in ("x-forwarded-for", "forwarded")]
    return [_bearer_token(http), http.client.host if http.client else "", str(forwarded)]


def _bearer_token(http: Request) -> str:
    scheme, _, token = http.headers.get("authorization", "").partition(" ")
    return token if scheme.lower() == "bearer" else ""


def _name_in(host: str) -> str:
    """Without the port."""
    return urlsplit(f"//{host}").hostname or ""
