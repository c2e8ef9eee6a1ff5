"""Protection from other sites: security headers, and checks of a request's origin and host."""

from aiohttp import web

from egowatch.config.hosts import is_loopback

OIDC_CALLBACK_PATH = "/sign-in/callback"

SECURITY_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    # Under no-referrer, browsers would submit same-origin forms with `Origin: null`.
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def reject_non_loopback_host(request: web.Request, missing_setting: str) -> None:
    """Prevent DNS rebinding: a site whose name resolves to 127.0.0.1 would count as same-origin."""
    try:
        host = request.url.host or ""
    except ValueError:
        host = ""
    if not is_loopback(host):
        raise web.HTTPForbidden(
            text=f"Without {missing_setting}, the Host header must name a loopback address."
        )


def reject_cross_site_request(request: web.Request) -> None:
    """Reject any request from another origin, except a top-level GET navigation."""
    fetch_site, origin = request.headers.get("Sec-Fetch-Site"), request.headers.get("Origin")
    if fetch_site is not None:
        is_same_origin = fetch_site in ("same-origin", "none")
    else:
        # Over plain HTTP to a remote host, browsers send only Origin. Scripts send neither header.
        is_same_origin = (
            origin is None or origin.partition("://")[2].lower() == request.host.lower()
        )
    is_navigation = request.method == "GET" and request.headers.get("Sec-Fetch-Dest") == "document"
    if not (is_same_origin or is_navigation):
        raise web.HTTPForbidden(text="The console rejects cross-site requests.")
