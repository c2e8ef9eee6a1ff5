"""Identifies the user of a request, and starts and ends sessions."""

import hashlib
import secrets
import threading
import time
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
from aiohttp import web

from egowatch.config.hosts import is_loopback
from egowatch.config.oidc import OidcSettings
from egowatch.console.shared_token import TOKEN_VARIABLE, load_token, matches_secret
from egowatch.errors import EgowatchError
from egowatch.snapshots.store import Store
from egowatch.snapshots.store.commit import Commit
from egowatch.snapshots.store.repositories.audit_log import (
    SYSTEM_ACTOR,
    Actor,
    Authentication,
    append_entry,
)
from egowatch.snapshots.store.repositories.sessions import (
    Role,
    Session,
    insert_session,
    list_sessions,
    revoke_sessions,
)

if TYPE_CHECKING:
    from egowatch.console.oidc import OidcClient

SESSION_LIFETIME_SECONDS = 12 * 3600

# Unauthenticated clients must not be able to fill the catalogue or to monopolise its write lock.
_MAX_AUDITED_FAILURES_PER_MINUTE = 30


@dataclass(frozen=True)
class User:
    authentication: Authentication
    role: Role = "analyst"
    name: str | None = None  # None without a session: each form then supplies a name


LOCAL_USER = User("local")


@dataclass(frozen=True)
class Credential:
    """The token or the OpenID Connect settings. A session is valid only with its credential."""

    authentication: Authentication
    secret: bytes = field(repr=False)
    store_id: str

    @property
    def id(self) -> str:
        return _derive_credential_id(self.secret, self.store_id)

    @property
    def cookie_name(self) -> str:
        """Browsers share a host's cookies among its ports, so each console needs its own name."""
        return f"egowatch_session_{self.id[:12]}"


class Authenticator:
    """Thread-safe. Its methods block on the catalogue."""

    def __init__(self, host: str, token_file: Path | None, oidc_settings: OidcSettings) -> None:
        self.token = load_token(token_file)
        self.oidc = _create_oidc_client(oidc_settings, host)
        self.requires_sign_in = bool(self.token or self.oidc)
        if not (self.requires_sign_in or is_loopback(host)):
            raise EgowatchError(
                f"host {host!r} is not a loopback address, so the console requires a token or "
                f"OpenID Connect: set {TOKEN_VARIABLE}, or pass --token-file or --oidc-issuer"
            )
        self._oidc_secret = msgspec.json.encode(oidc_settings)
        self._token_lock = threading.Lock()
        self._last_token_secret = self.token.read_secret() if self.token else None
        self._failure_lock = threading.Lock()
        self._failure_minute = self._failure_count = 0

    def identify_user(self, store: Store, request: web.Request) -> User | None:
        """Return None if `request` needs a sign-in."""
        if not self.requires_sign_in:
            return LOCAL_USER
        scheme, _, bearer_token = request.headers.get("Authorization", "").partition(" ")
        if scheme.lower() == "bearer" and self.verify_token(store, bearer_token):
            return User("token")
        for session in self._list_sessions(store, request):
            return User(session.authentication, session.role, session.name)
        return None

    def verify_token(self, store: Store, candidate: str) -> Credential | None:
        """Return the token's credential if `candidate` equals the current token."""
        credential = self._read_token_credential(store)
        return credential if credential and matches_secret(candidate, credential.secret) else None

    def get_oidc_credential(self, store: Store) -> Credential:
        return Credential("oidc", self._oidc_secret, store.id)

    def start_session(
        self,
        store: Store,
        request: web.Request,
        credential: Credential,
        name: str,
        role: Role,
        **audit_details: Any,
    ) -> str:
        """Replace the sessions of `request` with a new one, and return its cookie's value."""
        cookie_value, actor = secrets.token_urlsafe(32), Actor(name, credential.authentication)
        session = Session(
            cookie_hash=_hash_cookie(cookie_value),
            credential_id=credential.id,
            name=name,
            role=role,
            authentication=credential.authentication,
            expires_at=time.time() + SESSION_LIFETIME_SECONDS,
        )
        replaced_sessions = self._list_sessions(store, request)
        with store.commit() as commit:
            _revoke_own_sessions(commit, replaced_sessions, "signed in again")
            insert_session(commit, session)
            append_entry(
                commit, actor, "sign_in", role=role, address=request.remote, **audit_details
            )
        return cookie_value

    def end_sessions(self, store: Store, request: web.Request) -> list[str]:
        """Revoke the sessions of `request`, and return the names of this console's cookies."""
        if sessions := self._list_sessions(store, request):
            with store.commit() as commit:
                _revoke_own_sessions(commit, sessions, "signed out")
        return [credential.cookie_name for credential in self._list_credentials(store)]

    def record_failure(self, store: Store, request: web.Request, actor: Actor, reason: str) -> None:
        """Add a failed sign-in to the audit log, unless this minute's limit has been reached."""
        with self._failure_lock:
            minute = int(time.monotonic() // 60)
            self._failure_count = self._failure_count + 1 if minute == self._failure_minute else 1
            self._failure_minute = minute
            if self._failure_count > _MAX_AUDITED_FAILURES_PER_MINUTE:
                return
        with store.commit() as commit:
            append_entry(commit, actor, "sign_in_failed", reason=reason, address=request.remote)

    def _list_sessions(self, store: Store, request: web.Request) -> list[Session]:
        return [
            session
            for credential in self._list_credentials(store)
            if (cookie_value := request.cookies.get(credential.cookie_name))
            for session in list_sessions(
                store, cookie_hash=_hash_cookie(cookie_value), credential_id=credential.id
            )
        ]

    def _list_credentials(self, store: Store) -> list[Credential]:
        oidc_credential = self.get_oidc_credential(store) if self.oidc else None
        return list(filter(None, [oidc_credential, self._read_token_credential(store)]))

    def _read_token_credential(self, store: Store) -> Credential | None:
        """After a change, also revoke the old token's sessions, in case that token is restored."""
        with self._token_lock:
            secret = self.token.read_secret() if self.token else None
            if secret is None:
                return None
            if self._last_token_secret and self._last_token_secret != secret:
                old_id = _derive_credential_id(self._last_token_secret, store.id)
                with store.commit() as commit:
                    revoke_sessions(commit, SYSTEM_ACTOR, "token changed", credential_id=old_id)
            self._last_token_secret = secret
        return Credential("token", secret, store.id)


def _create_oidc_client(settings: OidcSettings, host: str) -> "OidcClient | None":
    if settings == OidcSettings():
        return None
    try:
        from egowatch.console.oidc import OidcClient
    except ImportError as error:
        raise EgowatchError("OpenID Connect needs the `oidc` extra") from error
    return OidcClient(settings, host)


def _revoke_own_sessions(commit: Commit, sessions: list[Session], reason: str) -> None:
    for session in sessions:
        actor = Actor(session.name, session.authentication)
        revoke_sessions(commit, actor, reason, cookie_hash=session.cookie_hash)


@lru_cache(8)
def _derive_credential_id(secret: bytes, store_id: str) -> str:
    """The id is stored, and a person may have chosen the token, so this is a password hash."""
    return hashlib.scrypt(secret, salt=store_id.encode(), n=1 << 14, r=8, p=1, dklen=16).hex()


def _hash_cookie(cookie_value: str) -> str:
    return hashlib.sha256(cookie_value.encode(errors="backslashreplace")).hexdigest()
