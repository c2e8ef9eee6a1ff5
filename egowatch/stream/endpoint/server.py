"""The HTTP routes of the endpoint."""

import asyncio
import gc
import logging
import time
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

import msgspec
from aiohttp import web
from prometheus_client import CollectorRegistry, Histogram

from egowatch.errors import EgowatchError
from egowatch.stream.endpoint import openapi
from egowatch.stream.endpoint.access import check_access
from egowatch.stream.endpoint.replies import ErrorReply, InvalidEventError, Reply
from egowatch.stream.ingest.decoding.limits import InvalidRecordError

if TYPE_CHECKING:
    from egowatch.stream.endpoint.scorer import Scorer

_LOAD_TIMEOUT_SECONDS = 60
_BODY_TIMEOUT_SECONDS = 10
_LATENCY_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.5, 2.5)
_log = logging.getLogger(__name__)


class ScoreServer:
    """The scorer is loaded on first use, since it holds its own copy of the behaviour state."""

    def __init__(self, location: str, catalogue: str | None, token: str | None) -> None:
        self.metrics_registry = CollectorRegistry()
        self._store_address = location, catalogue
        self._token = token
        self._loading: asyncio.Task[Scorer] | None = None
        self._latency = Histogram(
            "egowatch_score_request_seconds",
            "Time to answer POST /v1/score, by HTTP status.",
            ["status"],
            buckets=_LATENCY_BUCKETS,
            registry=self.metrics_registry,
        )
        self.app = web.Application(
            client_max_size=openapi.MAX_BODY_BYTES + 1,
            middlewares=[self._convert_errors],
            handler_args={"auto_decompress": False},
        )
        self.app.router.add_post(openapi.SCORE_PATH, self._handle_score)
        self.app.router.add_get(openapi.READY_PATH, self.handle_readiness)
        self.app.router.add_get(openapi.OPENAPI_PATH, self._handle_description)

    def start_loading(self) -> "asyncio.Task[Scorer]":
        """Start loading the scorer, unless that is in progress or has succeeded."""
        if self._loading is None or (self._loading.done() and self._loading.exception()):
            self._loading = asyncio.create_task(asyncio.to_thread(self._load_scorer))
        return self._loading

    async def handle_readiness(self, _: web.Request) -> web.Response:
        if not (loading := self.start_loading()).done():
            raise web.HTTPServiceUnavailable(text="the scorer is loading")
        if (scorer := loading.result()).model_version is None:
            raise web.HTTPServiceUnavailable(text="the store has no event model yet")
        is_stale = scorer.failure is not None
        return build_response({"model_version": scorer.model_version, "stale": is_stale})

    def _load_scorer(self) -> "Scorer":
        from egowatch.stream.endpoint.scorer import Scorer

        try:
            scorer = Scorer(*self._store_address)
        except Exception as error:
            _log.error("the scorer could not be loaded", extra={"cause": str(error)})
            raise
        # A full collection of the imported objects would pause requests for 100 ms.
        gc.freeze()
        _log.info("scorer loaded", extra={"model_version": scorer.model_version})
        return scorer

    async def _get_scorer(self) -> "Scorer":
        if not (loading := self.start_loading()).done():
            await asyncio.wait([loading], timeout=_LOAD_TIMEOUT_SECONDS)
        if not loading.done():
            raise web.HTTPServiceUnavailable(text="the scorer is still loading")
        try:
            return loading.result()
        except EgowatchError as error:
            raise web.HTTPServiceUnavailable(text=str(error)) from error

    @web.middleware
    async def _convert_errors(
        self, request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
    ) -> web.StreamResponse:
        start_time = time.perf_counter()
        try:
            response = await handler(request)
        except web.HTTPError as error:
            response = build_response(ErrorReply(error.text or error.reason), error.status)
            for name in {"Allow", "WWW-Authenticate"}.intersection(error.headers):
                response.headers[name] = error.headers[name]
        if request.path == openapi.SCORE_PATH:
            self._latency.labels(response.status).observe(time.perf_counter() - start_time)
        return response

    async def _handle_description(self, _: web.Request) -> web.Response:
        return build_response(openapi.build_description())

    async def _handle_score(self, request: web.Request) -> web.Response:
        check_access(request, self._token)
        body = await _read_body(request)
        scorer = await self._get_scorer()
        document = _parse_body(body)
        is_list = isinstance(document, list)
        replies: list[Reply] = []
        for index, event in enumerate(document if is_list else [document]):
            try:
                decoded = scorer.decode_event(event)
            except InvalidEventError as error:
                return build_response(ErrorReply(str(error), index if is_list else None), 422)
            if scorer.needs_store(decoded):
                replies.append(await asyncio.to_thread(scorer.score_decoded_event, decoded))
            else:
                replies.append(scorer.score_decoded_event(decoded))
            if is_list:
                await asyncio.sleep(0)  # so that a long list does not delay other requests
        return build_response(replies if is_list else replies[0])


def build_response(content: Any, status: int = 200) -> web.Response:
    body = msgspec.json.encode(content)
    return web.Response(body=body, status=status, content_type="application/json")


async def _read_body(request: web.Request) -> bytes:
    if request.headers.get("Content-Encoding", "identity") != "identity":
        raise web.HTTPUnsupportedMediaType(text="the body must not be compressed")
    size_bytes = request.content_length or 0
    try:
        if size_bytes <= openapi.MAX_BODY_BYTES:
            async with asyncio.timeout(_BODY_TIMEOUT_SECONDS):
                if (size_bytes := len(body := await request.read())) <= openapi.MAX_BODY_BYTES:
                    return body
    except web.HTTPRequestEntityTooLarge:
        pass
    except (TimeoutError, ConnectionError):
        message = f"the body did not arrive within {_BODY_TIMEOUT_SECONDS} seconds"
        raise web.HTTPRequestTimeout(text=message) from None
    message = f"the body is larger than the limit of {openapi.MAX_BODY_BYTES} bytes"
    raise web.HTTPRequestEntityTooLarge(openapi.MAX_BODY_BYTES, size_bytes, text=message)


def _parse_body(body: bytes) -> Any:
    from egowatch.stream.ingest.decoding.json_records import parse_document

    try:
        document = parse_document(body)
    except InvalidRecordError as error:
        raise web.HTTPBadRequest(text=str(error)) from None
    if isinstance(document, list) and len(document) > openapi.MAX_LIST_LENGTH:
        message = f"the list has {len(document)} events; the limit is {openapi.MAX_LIST_LENGTH}"
        raise web.HTTPRequestEntityTooLarge(openapi.MAX_LIST_LENGTH, len(document), text=message)
    return document
