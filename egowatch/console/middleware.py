"""Processing that applies to every request: access control, retries, error pages and headers."""

import asyncio
import logging

from aiohttp import web
from aiohttp.typedefs import Handler
from multidict import MultiDict

from egowatch.console.access import (
    OIDC_CALLBACK_PATH,
    SECURITY_HEADERS,
    reject_cross_site_request,
    reject_non_loopback_host,
)
from egowatch.console.authentication import LOCAL_USER
from egowatch.console.request_context import APP_STATE, USER, RequestContext, RoleError
from egowatch.console.sign_in import render_sign_in_page
from egowatch.errors import EgowatchError, MissingFileError

STATIC_ROUTE = "static"

# These need no authentication, and their handlers disclose nothing from the store.
_PUBLIC_PATHS = ("/sign-in", "/sign-in/oidc", OIDC_CALLBACK_PATH, "/sign-out")

_logger = logging.getLogger(__name__)


@web.middleware
async def enforce_access_control(request: web.Request, handler: Handler) -> web.StreamResponse:
    state = request.app[APP_STATE]
    if not state.authenticator.requires_sign_in:
        reject_non_loopback_host(request, "a token")
        request[USER] = LOCAL_USER  # set early, so that a failure of the store is described
    reject_cross_site_request(request)
    if request.match_info.route.name == STATIC_ROUTE:
        return await handler(request)
    user = await asyncio.to_thread(
        lambda: state.authenticator.identify_user(state.store_follower.refresh_store(), request)
    )
    if user:
        request[USER] = user
    if request.path not in _PUBLIC_PATHS:
        context = RequestContext(request, MultiDict(then=request.raw_path))
        if not user:
            return render_sign_in_page(context)
        if request.method not in ("GET", "HEAD"):
            context.require_analyst_role()
    return await handler(request)


@web.middleware
async def retry_on_missing_file(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Retry once, since compaction may delete a data file after the handler has listed it."""
    try:
        return await handler(request)
    except MissingFileError:
        return await handler(request)


@web.middleware
async def render_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Render a client error, or an `EgowatchError` with status 503, as an HTML page."""
    try:
        return await handler(request)
    except web.HTTPClientError as error:
        if isinstance(error, web.HTTPForbidden) and not isinstance(error, RoleError):
            raise  # the page layout would disclose details of the console to a rejected client
        status, message = error.status, error.text
    except EgowatchError as error:
        _logger.warning("%s", error)
        if request.writer.output_size:
            raise  # once streaming has started, only an aborted connection signals truncation
        status = 503
        message = str(error) if USER in request else "The store is unavailable. Try again shortly."
    context = RequestContext(request, MultiDict())
    return context.render_page("error.html", status=status, message=message)


async def add_response_headers(request: web.Request, response: web.StreamResponse) -> None:
    is_static = request.match_info.route.name == STATIC_ROUTE
    response.headers.update(SECURITY_HEADERS)
    response.headers["Cache-Control"] = "no-cache" if is_static else "no-store"
