"""Who may call the endpoint: a holder of the token or, without one, a local program."""

import hmac
from functools import lru_cache
from urllib.parse import urlsplit

from aiohttp import web

from egowatch.config.hosts import is_loopback
from egowatch.config.secrets import read_secret
from egowatch.errors import EgowatchError

TOKEN_VARIABLE = "EGOWATCH_SCORE_TOKEN"
_MIN_TOKEN_LENGTH = 16


def load_token() -> str | None:
    if (token := read_secret(TOKEN_VARIABLE)) is None or token == "":
        return None
    if len(token := token.strip()) < _MIN_TOKEN_LENGTH:
        raise EgowatchError(f"{TOKEN_VARIABLE} must have at least {_MIN_TOKEN_LENGTH} characters")
    return token


def format_missing_token_message(host: str) -> str:
    return (
        f"--http-host {host} is not a loopback address, so /v1/score requires a token:"
        f" start the service with {TOKEN_VARIABLE} or {TOKEN_VARIABLE}_FILE"
    )


def check_access(request: web.Request, token: str | None) -> None:
    """Raise 401 or 403. A browser never adds a bearer token by itself, so one is sufficient."""
    if token is not None:
        scheme, _, credentials = request.headers.get("Authorization", "").partition(" ")
        encoded = (text.encode(errors="surrogateescape") for text in (credentials.strip(), token))
        if not (hmac.compare_digest(*encoded) and scheme.lower() == "bearer"):
            raise web.HTTPUnauthorized(
                text=f"send the header `Authorization: Bearer TOKEN`, with {TOKEN_VARIABLE}",
                headers={"WWW-Authenticate": "Bearer"},
            )
    elif "Origin" in request.headers or "Sec-Fetch-Site" in request.headers:
        raise web.HTTPForbidden(text="without a token, requests from browsers are refused")
    elif not _is_loopback_header(request.host):
        # A site whose name resolves to 127.0.0.1 would otherwise count as local.
        raise web.HTTPForbidden(
            text="without a token, the Host header must be localhost or a loopback address"
        )


@lru_cache(maxsize=16)
def _is_loopback_header(host: str) -> bool:
    try:
        return is_loopback(urlsplit(f"//{host}").hostname or "")
    except ValueError:
        return False
