"""The per-request context of the page handlers, which are synchronous and run in worker threads."""

import asyncio
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar
from urllib.parse import unquote, urlencode

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler
from multidict import MultiDict

from egowatch.config.entities import KIND_SEPARATOR
from egowatch.config.settings import Settings
from egowatch.console.authentication import Authenticator, User
from egowatch.console.detectors import read_detector_styles
from egowatch.console.formatting import format_time
from egowatch.console.queue import EXPLORE_FILTER, AlertQueue, QueueFilters
from egowatch.console.rendering import render_template
from egowatch.console.store_follower import StoreFollower
from egowatch.snapshots.store import Store
from egowatch.snapshots.store.repositories.audit_log import Actor
from egowatch.snapshots.times import get_slice_start
from egowatch.stream.alerting.alert import Alert
from egowatch.stream.alerting.sentences import ReasonText, describe_reasons

ANALYST_COOKIE = "egowatch_analyst"

_FORM_CONTENT_TYPE = "application/x-www-form-urlencoded"

T = TypeVar("T")


@dataclass(frozen=True)
class AppState:
    store_follower: StoreFollower
    authenticator: Authenticator
    default_analyst: str


APP_STATE = web.AppKey("app_state", AppState)
USER = web.RequestKey("user", User)


class RoleError(web.HTTPForbidden):
    """The user is signed in, but lacks the role for the request."""


@dataclass
class RequestContext:
    request: web.Request
    fields: MultiDict[str]  # the URL's query parameters, then the form's fields

    @property
    def app_state(self) -> AppState:
        return self.request.app[APP_STATE]

    @cached_property
    def store(self) -> Store:
        return self.app_state.store_follower.store

    @property
    def authenticator(self) -> Authenticator:
        return self.app_state.authenticator

    @property
    def user(self) -> User | None:
        """None before sign-in."""
        return self.request.get(USER)

    @property
    def is_analyst(self) -> bool:
        return self.user is not None and self.user.role == "analyst"

    @property
    def session_name(self) -> str | None:
        return self.user.name if self.user else None

    @property
    def actor(self) -> Actor:
        """The user, for the audit log."""
        assert self.user, "the middleware authenticates every request for a non-public path"
        return Actor(self.analyst_name, self.user.authentication)

    @property
    def analyst_name(self) -> str:
        """The only source of the name in verdicts, comments, assignments and the `mine` filter."""
        if self.session_name:
            return self.session_name
        typed_name = self.fields.get("analyst", "").strip() if self.request.method == "POST" else ""
        cookie_value = unquote(self.request.cookies.get(ANALYST_COOKIE, ""))
        return typed_name or cookie_value or self.app_state.default_analyst

    @cached_property
    def settings(self) -> Settings:
        return self.store.get_settings()

    @cached_property
    def entity_kinds(self) -> tuple[str, ...]:
        return self.settings.reading.entity_kinds.names

    @cached_property
    def detector_styles(self) -> dict[str, str]:
        return read_detector_styles(self.store)

    @cached_property
    def queue_filters(self) -> QueueFilters:
        filters = self.parse_fields(QueueFilters)
        detector = filters.detector
        if detector and detector != EXPLORE_FILTER and detector not in self.detector_styles:
            choices = ", ".join([*self.detector_styles, EXPLORE_FILTER])
            raise web.HTTPBadRequest(
                text=f"Invalid request: detector must be one of {choices}; got {detector!r}."
            )
        return filters

    def require_analyst_role(self) -> None:
        if not self.is_analyst:
            raise RoleError(text="This needs the analyst role, and you are signed in as a viewer.")

    def create_queue(self) -> AlertQueue:
        return AlertQueue(self.store, self.queue_filters, self.analyst_name)

    def get_entity_kind(self, entity: str) -> str | None:
        kind, separator, _ = entity.partition(KIND_SEPARATOR)
        return kind if separator and kind in self.entity_kinds else None

    def describe_reasons(self, alert: Alert) -> list[ReasonText]:
        return describe_reasons(alert, self.settings.pipeline.slice)

    def format_slice(self, slice_number: int) -> str:
        return format_time(get_slice_start(slice_number, self.settings.pipeline.slice))

    def parse_fields(self, struct_type: type[T]) -> T:
        """Convert `fields` to `struct_type`. Empty values, which forms submit, take the default."""
        non_empty_fields = {name: value for name, value in self.fields.items() if value}
        return convert_input(non_empty_fields, struct_type)

    def build_filtered_url(self, path: str, **overrides: Any) -> str:
        """Return the URL of `path` with this request's queue filters, updated by `overrides`."""
        return build_url(path, **msgspec.to_builtins(self.queue_filters) | overrides)

    def render_page(
        self, template_name: str, *, status: int = 200, **variables: Any
    ) -> web.Response:
        html = render_template(template_name, context=self, build_url=build_url, **variables)
        return web.Response(text=html, status=status, content_type="text/html")

    def set_cookie(
        self,
        response: web.StreamResponse,
        name: str,
        value: str,
        max_age_seconds: int,
        path: str = "/",
    ) -> None:
        # A GET request has no Origin header, and a proxy terminates TLS.
        oidc = self.authenticator.oidc
        url = self.request.headers.get("Origin") or (oidc and oidc.settings.oidc_redirect_url) or ""
        response.set_cookie(
            name,
            value,
            max_age=max_age_seconds,
            path=path,
            httponly=True,
            samesite="Lax",
            secure=url.startswith("https://"),
        )


def build_url(path: str, **parameters: Any) -> str:
    """Return `path` with a query string of the `parameters` that are not None."""
    query = urlencode(
        {name: value for name, value in parameters.items() if value is not None}, doseq=True
    )
    return f"{path}?{query}" if query else path


def convert_input(value: Mapping[str, str] | list[str], target_type: type[T]) -> T:
    """Convert strings from a request to `target_type`, or raise `HTTPBadRequest`."""
    try:
        return msgspec.convert(value, target_type, strict=False)
    except msgspec.ValidationError as error:
        raise web.HTTPBadRequest(text=f"Invalid request: {error}") from error


def build_redirect(location: str) -> web.Response:
    return web.Response(status=303, headers={"Location": location})


async def read_request_context(request: web.Request) -> RequestContext:
    if request.body_exists and request.content_type != _FORM_CONTENT_TYPE:
        raise web.HTTPUnsupportedMediaType(
            text=f"Content-Type must be {_FORM_CONTENT_TYPE}; got {request.content_type!a}."
        )
    try:
        items = [*request.query.items(), *(await request.post()).items()]
        fields = MultiDict((name, str(value)) for name, value in items)
        encoded_values = "".join([*fields.values(), *request.match_info.values()]).encode()
    except (UnicodeError, LookupError) as error:
        raise web.HTTPBadRequest(text="The request is not valid UTF-8.") from error
    if b"\0" in encoded_values:
        raise web.HTTPBadRequest(text="The request contains a NUL character.")
    return RequestContext(request, fields)


def wrap_in_thread(handler: Callable[[RequestContext], web.Response]) -> Handler:
    """Return an aiohttp handler that runs the synchronous `handler` in a worker thread."""

    async def handle_request(request: web.Request) -> web.Response:
        return await asyncio.to_thread(handler, await read_request_context(request))

    return handle_request
