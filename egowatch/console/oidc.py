"""An OpenID Connect client, on Authlib: the authorization code flow with PKCE, and roles."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import requests
from authlib.common.errors import AuthlibBaseError
from authlib.integrations.base_client import FrameworkIntegration, OAuth2Mixin, OpenIDMixin
from authlib.integrations.requests_client import OAuth2Session
from authlib.oidc.discovery import get_well_known_url
from joserfc.errors import JoseError

from egowatch.config.hosts import is_loopback
from egowatch.config.oidc import CLIENT_SECRET_VARIABLE, OidcSettings
from egowatch.config.secrets import read_secret
from egowatch.console.access import OIDC_CALLBACK_PATH
from egowatch.errors import EgowatchError, UnavailableError
from egowatch.snapshots.store.repositories.sessions import Role
from egowatch.stream.alerting.casework import MAX_ANALYST_LENGTH

_TIMEOUT_SECONDS = 10
# The provider's metadata and keys, and the client secret, are read again after this long.
_CACHE_SECONDS = 300


class Identity(NamedTuple):
    subject: str
    name: str
    role: Role | None  # None denies access


class _AuthlibApp(OAuth2Mixin[requests.Response], OpenIDMixin):
    client_cls = OAuth2Session


class OidcClient:
    """Its methods block. They raise `UnavailableError` if the provider does not respond properly,
    and `EgowatchError` if a sign-in is invalid.
    """

    def __init__(self, settings: OidcSettings, host: str) -> None:
        _validate_settings(settings, host)
        self.settings = settings
        self._get_cached_app = lru_cache(1)(lambda _period: self._create_app())
        self._get_app()  # raises at start-up if there is no client secret

    def create_authorization(self, redirect_url: str) -> dict[str, str]:
        """Return the provider's `url`, with a new `state`, `nonce` and `code_verifier`."""
        with self._translate_errors():
            return self._get_app().create_authorization_url(redirect_url)

    def redeem_code(self, code: str, redirect_url: str, code_verifier: str, nonce: str) -> Identity:
        """Fetch the ID token, and verify its signature, issuer, audience, expiry and `nonce`."""
        with self._translate_errors():
            app = self._get_app()
            token = app.fetch_access_token(redirect_url, code=code, code_verifier=code_verifier)
            claims = app.parse_id_token(token, nonce)
        if claims is None:
            raise EgowatchError("the provider returned no ID token")
        name = _get_claim(claims, self.settings.oidc_name_claim)
        name = name.strip() if isinstance(name, str) else ""
        if not 0 < len(name) <= MAX_ANALYST_LENGTH or "\0" in name:
            raise EgowatchError(
                f"the ID token's claim {self.settings.oidc_name_claim!r} (--oidc-name-claim) must "
                f"be a name of 1 to {MAX_ANALYST_LENGTH} characters"
            )
        return Identity(str(claims["sub"]), name, self._get_role(claims))

    def _get_role(self, claims: Mapping[str, Any]) -> Role | None:
        claim = _get_claim(claims, self.settings.oidc_role_claim)
        values = claim if isinstance(claim, list) else [claim]
        if any(value in self.settings.oidc_analyst for value in values):
            return "analyst"
        return "viewer" if any(value in self.settings.oidc_viewer for value in values) else None

    def _get_app(self) -> _AuthlibApp:
        return self._get_cached_app(time.monotonic() // _CACHE_SECONDS)

    def _create_app(self) -> _AuthlibApp:
        if not (client_secret := read_secret(CLIENT_SECRET_VARIABLE)):
            raise EgowatchError(
                f"--oidc-issuer needs {CLIENT_SECRET_VARIABLE} or {CLIENT_SECRET_VARIABLE}_FILE"
            )
        return _AuthlibApp(
            FrameworkIntegration("egowatch"),
            client_id=self.settings.oidc_client_id,
            client_secret=client_secret,
            issuer=self.settings.oidc_issuer,
            server_metadata_url=get_well_known_url(self.settings.oidc_issuer or "", external=True),
            client_kwargs={
                "scope": self.settings.oidc_scope,
                "code_challenge_method": "S256",
                "default_timeout": _TIMEOUT_SECONDS,
            },
        )

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        # Authlib raises RuntimeError for incomplete metadata. RequestException is an OSError.
        except (OSError, RuntimeError) as error:
            raise UnavailableError(
                f"the request to the provider {self.settings.oidc_issuer} failed: {error}"
            ) from error
        except (AuthlibBaseError, JoseError, ValueError) as error:
            raise EgowatchError(f"the provider's response was rejected: {error}") from error


def _get_claim(claims: Mapping[str, Any], path: str) -> Any:
    """A name that contains dots, such as a URL, takes precedence over nested claims."""
    if path in claims:
        return claims[path]
    parent_name, _, remaining_path = path.partition(".")
    parent = claims.get(parent_name)
    return _get_claim(parent, remaining_path) if isinstance(parent, Mapping) else None


def _validate_settings(settings: OidcSettings, host: str) -> None:
    if not (settings.oidc_issuer and settings.oidc_client_id):
        raise EgowatchError("OpenID Connect needs both --oidc-issuer and --oidc-client-id")
    _validate_url("--oidc-issuer", settings.oidc_issuer)
    if not (settings.oidc_analyst or settings.oidc_viewer):
        raise EgowatchError("without --oidc-analyst or --oidc-viewer, no user would have a role")
    if "openid" not in settings.oidc_scope.split():
        raise EgowatchError(f"--oidc-scope must include openid; got {settings.oidc_scope!r}")
    if url := settings.oidc_redirect_url:
        _validate_url("--oidc-redirect-url", url)
        if urlsplit(url).path != OIDC_CALLBACK_PATH:
            raise EgowatchError(
                f"the path of --oidc-redirect-url must be {OIDC_CALLBACK_PATH}; got {url!r}"
            )
    elif not is_loopback(host):
        raise EgowatchError(
            f"host {host!r} is not a loopback address, so OpenID Connect needs "
            f"--oidc-redirect-url https://CONSOLE_HOST{OIDC_CALLBACK_PATH}"
        )


def _validate_url(option: str, url: str) -> None:
    try:
        scheme, host = urlsplit(url).scheme, urlsplit(url).hostname
    except ValueError:
        scheme, host = "", None
    if not (host and (scheme == "https" or (scheme == "http" and is_loopback(host)))):
        raise EgowatchError(f"{option} must be an https URL, or http on loopback; got {url!r}")
