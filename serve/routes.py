"""The HTTP routes of one replica."""

import asyncio
import json
import time
from collections.abc import Callable, Mapping
from http import HTTPStatus
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jinja2
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException

from shotcaller.errors import ShotcallerError, summarize_error
from shotcaller.serve import schemas
from shotcaller.serve.auth import authorize_request
from shotcaller.serve.batcher import INTERNAL_ERROR, BatchKey
from shotcaller.serve.gateway import CLIENT_CLOSED_REQUEST
from shotcaller.serve.messages import replica_logger
from shotcaller.serve.options import Limits
from shotcaller.serve.replica import Replica
from shotcaller.serve.validation import read_select_request, resolve_request_settings, validate_queue_capacity

PAGE_DIRECTORY = Path(__file__).with_name("pages")
CONTENT_SECURITY_POLICY = (
    "default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'; connect-src 'self'; img-src data:; "
    "frame-ancestors 'none'; form-action 'none'"
)
ERROR_DESCRIPTIONS = {
    400: "The body is not JSON",
    401: "The token is missing or incorrect",
    403: "The server has no token, and the request is not local",
    408: "The body did not arrive in time",
    409: "The pool cannot be used, or lost over half of its rows; the previous version is still served",
    413: "The request exceeds a size limit",
    422: "An invalid value, a search that exceeds a limit, or a query that has no prompt",
    429: "The queue is full; see Retry-After",
}


class RouteHandlers:
    """The request handlers of `replica`. The docstring of a public handler is its description in OpenAPI."""

    def __init__(self, replica: Replica, limits: Limits, token_hash: bytes | None) -> None:
        self._replica = replica
        self._limits = limits
        self._token_hash = token_hash

    async def select_examples(self, request: Request) -> Response:
        """Select and order the demonstrations for one query, or for several."""
        start_time = time.perf_counter()
        status = 500
        try:
            authorize_request(request, self._token_hash)
            response = _build_json_response(await self._process_select_request(request))
            status = response.status_code
            self._replica.metrics.request_seconds.observe(time.perf_counter() - start_time)
            return response
        except HTTPException as error:
            status = int(error.status_code)
            raise
        except asyncio.CancelledError:
            status = CLIENT_CLOSED_REQUEST
            raise
        finally:
            self._replica.metrics.request_count.labels(status).inc()

    async def reload_pool(self, request: Request, force: bool = False) -> Response:
        """Read the pool again, and respond once every replica serves the new version.

        A pool that has lost over half of its rows needs `?force=true`.
        """
        authorize_request(request, self._token_hash)
        previous_version = self._replica.selector.version
        try:
            selector = await self._replica.reload_pool(force=force)
        except (ShotcallerError, OSError) as error:
            raise HTTPException(HTTPStatus.CONFLICT, f"{summarize_error(error)}.") from None
        status = {"version": selector.version, "rows": selector.rows}
        return _build_json_response(status | {"previous": previous_version, "warnings": selector.warnings})

    async def get_settings(self, request: Request) -> Response:
        """Return the server's method and limits."""
        authorize_request(request, self._token_hash)
        selector = self._replica.selector
        content = self._get_status()
        for name in ("model", "select", "order", "criterion", "shots"):
            content[name] = getattr(selector.settings, name)
        content["query_keys"] = selector.query_keys
        content["limits"] = self._limits.to_dict()
        return _build_json_response(content)

    async def check_health(self) -> Response:
        """Return 200 once the model is loaded, regardless of the load."""
        return _build_json_response(self._get_status())

    async def check_readiness(self) -> Response:
        """Return 200 if the queue would accept a query."""
        validate_queue_capacity(self._replica.batcher.queue_length, 1, self._limits)
        return _build_json_response(self._get_status())

    async def export_metrics(self, request: Request) -> Response:
        """Return the metrics of every replica in Prometheus's text format."""
        authorize_request(request, self._token_hash)
        return Response(self._replica.export_metrics(), media_type=CONTENT_TYPE_LATEST)

    def _get_status(self) -> dict[str, Any]:
        selector = self._replica.selector
        return {"version": selector.version, "rows": selector.rows}

    async def _process_select_request(self, request: Request) -> dict[str, Any]:
        select_request = await read_select_request(request, self._limits)
        queries = select_request.all_queries
        selector = self._replica.selector
        batcher = self._replica.batcher
        settings = resolve_request_settings(select_request, selector, self._limits)
        validate_queue_capacity(batcher.queue_length, len(queries), self._limits)

        key = BatchKey(selector, settings.shots, settings.order, select_request.explain)
        selections = await batcher.select_examples(key, queries, selector.count_permutations(settings))
        for selection in selections:
            self._replica.metrics.query_count.labels("failed" if selection.error else "answered").inc()

        results = [schemas.serialize_selection(selection) for selection in selections]
        if select_request.queries:
            return {"version": selector.version, "results": results}
        error = selections[0].error
        if error:
            status = HTTPStatus.INTERNAL_SERVER_ERROR if error == INTERNAL_ERROR else HTTPStatus.UNPROCESSABLE_CONTENT
            raise HTTPException(status, f"There is no prompt: {error}.")
        return {"version": selector.version, **results[0]}


def create_http_app(replica: Replica, limits: Limits, token_hash: bytes | None) -> FastAPI:
    """Return the ASGI application of `replica`, which enforces `limits` and requires the token of `token_hash`."""
    # FastAPI's own /docs would run a third-party script on the origin that serves the pool's text.
    app = FastAPI(title="shotcaller", version=version("shotcaller"), docs_url=None, redoc_url=None)
    _add_api_routes(app, RouteHandlers(replica, limits, token_hash), has_token=bool(token_hash))
    _add_page_routes(app)
    app.exception_handler(HTTPException)(_handle_http_error)
    app.exception_handler(RequestValidationError)(_handle_parameter_error)
    app.exception_handler(Exception)(_handle_internal_error)
    app.openapi()["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    return app


def _add_api_routes(app: FastAPI, handlers: RouteHandlers, *, has_token: bool) -> None:
    def add_route(route: str, handler: Callable[..., Any], model: Any, *error_statuses: int, **options: Any) -> None:
        method, path = route.split()
        responses: dict[int | str, dict[str, Any]] = {
            status: {"model": schemas.ErrorResponse, "description": ERROR_DESCRIPTIONS[status]}
            for status in error_statuses
        }
        if has_token and HTTPStatus.UNAUTHORIZED in error_statuses:
            options.setdefault("openapi_extra", {})["security"] = [{"token": []}]
        app.add_api_route(path, handler, methods=[method], response_model=model, responses=responses, **options)

    # The handler reads the body itself, to enforce `max_body`, so FastAPI cannot infer its schema.
    request_content = {"application/json": {"schema": schemas.SelectRequest.model_json_schema()}}
    request_spec = {"requestBody": {"required": True, "content": request_content}}
    select_model = schemas.SelectResponse | schemas.BatchSelectResponse
    select_errors = (400, 401, 403, 408, 413, 422, 429)
    add_route("POST /select", handlers.select_examples, select_model, *select_errors, openapi_extra=request_spec)
    add_route("POST /reload", handlers.reload_pool, schemas.ReloadResponse, 401, 403, 409, 422)
    add_route("GET /settings", handlers.get_settings, schemas.SettingsResponse, 401, 403)
    add_route("GET /health", handlers.check_health, schemas.StatusResponse)
    add_route("HEAD /health", handlers.check_health, None, include_in_schema=False)
    add_route("GET /ready", handlers.check_readiness, schemas.StatusResponse, 429)
    add_route("GET /metrics", handlers.export_metrics, None, 401, 403, response_class=Response)


def _add_page_routes(app: FastAPI) -> None:
    @app.get("/", include_in_schema=False)
    async def get_index_page() -> Response:
        return _build_page_response((PAGE_DIRECTORY / "index.html").read_text("utf-8"))

    @app.get("/docs", include_in_schema=False)
    async def get_docs_page() -> Response:
        template = jinja2.Template((PAGE_DIRECTORY / "docs.html").read_text("utf-8"), autoescape=True)
        return _build_page_response(template.render(app.openapi()))


async def _handle_http_error(_request: Request, error: HTTPException) -> Response:
    return _build_json_response({"error": error.detail}, int(error.status_code), error.headers)


async def _handle_parameter_error(_request: Request, error: RequestValidationError) -> Response:
    first_error = error.errors()[0]
    return _build_json_response({"error": f"`{first_error['loc'][-1]}`: {first_error['msg']}."}, 422)


async def _handle_internal_error(request: Request, error: Exception) -> Response:
    replica_logger.error("A request to %s failed.", request.url.path, exc_info=error)
    return _build_json_response({"error": "The server failed on this request; see its log for the cause."}, 500)


def _build_page_response(html: str) -> Response:
    return Response(html, headers={"Content-Security-Policy": CONTENT_SECURITY_POLICY}, media_type="text/html")


def _build_json_response(content: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    # Starlette's JSONResponse encodes as UTF-8, which fails if an error message quotes a lone surrogate.
    return Response(json.dumps(content, separators=(",", ":")), status, headers, "application/json")
