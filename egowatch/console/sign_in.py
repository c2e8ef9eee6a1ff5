"""Handlers for signing in, with the console's token or OpenID Connect, and for signing out."""

import logging
from typing import TYPE_CHECKING, Any
from urllib.parse import parse_qsl, quote, unquote, urlencode

from aiohttp import web

from egowatch.console.access import OIDC_CALLBACK_PATH, reject_non_loopback_host
from egowatch.console.authentication import SESSION_LIFETIME_SECONDS, Credential
from egowatch.console.request_context import RequestContext, build_redirect
from egowatch.errors import EgowatchError, UnavailableError
from egowatch.snapshots.store.repositories.audit_log import Actor
from egowatch.snapshots.store.repositories.sessions import Role
from egowatch.stream.alerting.casework import MAX_ANALYST_LENGTH

if TYPE_CHECKING:
    from egowatch.console.oidc import OidcClient

# The browser keeps a pending authorization, so any replica can complete it. The cookie's name ends
# in the `state` parameter, which binds the callback to that browser.
_AUTHORIZATION_COOKIE_PREFIX = "egowatch_oidc_"
_AUTHORIZATION_LIFETIME_SECONDS = 600
_MAX_TARGET_LENGTH = 700  # a cookie holds 4,096 bytes, and encoding turns a character into up to 5

_logger = logging.getLogger(__name__)


def render_sign_in_page(
    context: RequestContext, error_message: str = "", status: int = 401
) -> web.Response:
    response = context.render_page("sign_in.html", status=status, error_message=error_message)
    if status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    return response


def open_sign_in_page(context: RequestContext) -> web.Response:
    if context.user:
        return build_redirect(_get_target(context))
    return render_sign_in_page(context, status=200)


def sign_in_with_token(context: RequestContext) -> web.Response:
    """Verify the `token` field, start a session and redirect to the `then` field."""
    authenticator, name = context.authenticator, context.fields.get("analyst", "").strip()
    if not authenticator.token:
        raise web.HTTPNotFound(text="This console has no token.")
    credential = authenticator.verify_token(context.store, context.fields.get("token", ""))
    if not credential:
        # The name is omitted, since the user may have typed the token there.
        return _reject_sign_in(context, Actor("", "token"), "the token is incorrect")
    if not 0 < len(name) <= MAX_ANALYST_LENGTH:
        return render_sign_in_page(
            context, f"The name must have 1 to {MAX_ANALYST_LENGTH} characters; got {len(name)}."
        )
    return _start_session(context, credential, name, "analyst")


def redirect_to_provider(context: RequestContext) -> web.Response:
    client = _get_oidc_client(context)
    try:
        authorization = client.create_authorization(_get_redirect_url(context, client))
    except EgowatchError as error:
        return _report_provider_failure(context, error)
    response, target = build_redirect(authorization["url"]), _get_target(context)
    pending = {name: authorization[name] for name in ("nonce", "code_verifier")}
    pending["then"] = target if len(target) <= _MAX_TARGET_LENGTH else "/"
    context.set_cookie(
        response,
        _AUTHORIZATION_COOKIE_PREFIX + authorization["state"],
        quote(urlencode(pending), safe=""),
        _AUTHORIZATION_LIFETIME_SECONDS,
        path=OIDC_CALLBACK_PATH,
    )
    return response


def complete_oidc_sign_in(context: RequestContext) -> web.Response:
    client = _get_oidc_client(context)
    cookie_name = _AUTHORIZATION_COOKIE_PREFIX + context.fields.get("state", "")
    pending = dict(parse_qsl(unquote(context.request.cookies.get(cookie_name, ""))))
    # Authlib does not verify an empty nonce.
    if not (pending.get("nonce") and pending.get("code_verifier")):
        reason = "the request has expired, or began in another browser or at another host name"
        return _reject_sign_in(context, Actor("", "oidc"), reason)
    context.fields["then"] = pending.get("then", "/")
    response = _redeem_code(context, client, pending)
    response.del_cookie(cookie_name, path=OIDC_CALLBACK_PATH)
    return response


def sign_out(context: RequestContext) -> web.Response:
    response = build_redirect("/")
    for cookie_name in context.authenticator.end_sessions(context.store, context.request):
        response.del_cookie(cookie_name)
    return response


def _redeem_code(
    context: RequestContext, client: "OidcClient", pending: dict[str, str]
) -> web.Response:
    if not (code := context.fields.get("code")):
        error_code = context.fields.get("error", "no code")[:100]
        return _reject_sign_in(context, Actor("", "oidc"), f"the provider returned {error_code!r}")
    redirect_url = _get_redirect_url(context, client)
    try:
        identity = client.redeem_code(
            code, redirect_url, pending["code_verifier"], pending["nonce"]
        )
    except UnavailableError as error:
        return _report_provider_failure(context, error)
    except EgowatchError as error:
        return _reject_sign_in(context, Actor("", "oidc"), str(error))
    if identity.role is None:
        claim_name = client.settings.oidc_role_claim
        reason = f"the claim {claim_name!r} gives {identity.name} no role in this console"
        return _reject_sign_in(context, Actor(identity.name, "oidc"), reason, status=403)
    credential = context.authenticator.get_oidc_credential(context.store)
    return _start_session(
        context, credential, identity.name, identity.role, subject=identity.subject
    )


def _start_session(
    context: RequestContext, credential: Credential, name: str, role: Role, **audit_details: Any
) -> web.Response:
    cookie_value = context.authenticator.start_session(
        context.store, context.request, credential, name, role, **audit_details
    )
    response = build_redirect(_get_target(context))
    context.set_cookie(response, credential.cookie_name, cookie_value, SESSION_LIFETIME_SECONDS)
    return response


def _reject_sign_in(
    context: RequestContext, actor: Actor, reason: str, status: int = 401
) -> web.Response:
    context.authenticator.record_failure(context.store, context.request, actor, reason)
    return render_sign_in_page(context, f"Not signed in: {reason}.", status)


def _report_provider_failure(context: RequestContext, error: EgowatchError) -> web.Response:
    _logger.warning("%s", error)
    message = "The request to the identity provider failed. The console's log has the cause."
    return render_sign_in_page(context, message, 503)


def _get_oidc_client(context: RequestContext) -> "OidcClient":
    if not context.authenticator.oidc:
        raise web.HTTPNotFound(text="This console does not use OpenID Connect.")
    return context.authenticator.oidc


def _get_redirect_url(context: RequestContext, client: "OidcClient") -> str:
    if client.settings.oidc_redirect_url:
        return client.settings.oidc_redirect_url
    reject_non_loopback_host(context.request, "--oidc-redirect-url")
    return f"http://{context.request.host}{OIDC_CALLBACK_PATH}"


def _get_target(context: RequestContext) -> str:
    """Return the `then` field as a path on this console."""
    # Exactly one leading slash, and percent-encoded backslashes, prevent an open redirect.
    return "/" + quote(context.fields.get("then", "").lstrip("/"), safe="/?&=%+")
