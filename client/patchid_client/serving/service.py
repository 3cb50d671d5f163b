"""The FastAPI application. Photos stay in memory, and no request is logged."""

import base64
import secrets
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Literal

from fastapi import Depends, FastAPI, Query, Request
from fastapi.exception_handlers import http_exception_handler
from fastapi.responses import HTMLResponse, Response
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    Info,
    ProcessCollector,
    generate_latest,
)
from pydantic import BaseModel, ConfigDict, Field, with_config
from starlette.exceptions import HTTPException

from patchid_client.imaging.decoding import encode_png, has_image_signature
from patchid_client.serving.settings import ServiceSettings, is_loopback
from patchid_client.serving.uploads import (
    DrainBodyMiddleware,
    UploadMemoryLimiter,
    await_or_cancel,
    create_overload_error,
    read_upload,
    validate_upload_size,
)
from patchid_common.config.settings import Settings
from patchid_common.installation import get_release
from patchid_common.io.web import render_page
from patchid_common.model.verdict import Result

if TYPE_CHECKING:
    from patchid_client.inference.detector import Detector

UPLOAD_MEMORY_FACTOR = 16
"""The memory limit of all concurrent uploads, as a multiple of `max_upload`."""
_LATENCY_BUCKETS_SECONDS = (0.1, 0.2, 0.3, 0.5, 0.75, 1, 2, 5, 10, 30)
_BINARY_SCHEMA = {"type": "string", "format": "binary"}
_FORM_SCHEMA = {"type": "object", "properties": {"photo": _BINARY_SCHEMA}, "required": ["photo"]}
_REQUEST_BODY = {
    "required": True,
    "content": {
        "application/octet-stream": {"schema": _BINARY_SCHEMA},
        "multipart/form-data": {"schema": _FORM_SCHEMA},
    },
}
_ERROR_DESCRIPTIONS = {
    400: "The request contains no file, or more than one",
    401: "The bearer token is missing or invalid",
    403: "No token is configured, and the request is cross-origin or names a non-loopback host",
    408: "The upload timed out",
    413: "The upload exceeds the size limit",
    415: "The upload is not in a supported image format",
    503: "The service is overloaded. Retry after the Retry-After interval",
}


class ScoreQuery(Settings):
    """Query parameters. Unknown ones are rejected, so that `threshold` is not silently ignored."""

    heatmap: bool = Field(default=False, description="Include a heatmap in the response.")


@with_config(
    ConfigDict(use_attribute_docstrings=True, json_schema_serialization_defaults_required=True)
)
@dataclass(frozen=True)
class Assessment(Result):
    # The response body. Pydantic publishes the docstring as the description of its OpenAPI schema.
    __doc__ = Result.__doc__

    heatmap: str | None = None  # type: ignore[assignment]


class HealthResponse(BaseModel):
    status: Literal["ok"] = "ok"
    synthetic: bool
    model: str
    release: str


class ErrorResponse(BaseModel):
    detail: str


class ServiceMetrics:
    """Prometheus metrics. They are aggregates, and contain no data of an individual photo."""

    def __init__(self, model_id: str) -> None:
        registry = self.registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        service_info = Info("patchid", "Served model and PatchID release", registry=registry)
        service_info.info({"model": model_id, "release": get_release()})
        self.verdicts = Counter(
            "patchid_verdicts", "Verdicts returned", ["verdict", "code"], registry=registry
        )
        self.rejected_requests = Counter(
            "patchid_refused_requests", "Rejected requests", ["status"], registry=registry
        )
        self.scoring_latency = Histogram(
            "patchid_scoring_seconds",
            "Time to score a photo",
            buckets=_LATENCY_BUCKETS_SECONDS,
            registry=registry,
        )
        self.pending_photos = Gauge(
            "patchid_photos_admitted", "Photos queued or being scored", registry=registry
        )


def _create_authorizer(token: str | None) -> Callable[..., Awaitable[None]]:
    """Create a dependency that requires `token`, or else a same-origin loopback request."""

    async def authorize_request(
        request: Request,
        bearer: Annotated[
            HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))
        ],
    ) -> None:
        if token is None:
            # Blocks DNS rebinding and cross-site requests from pages in the operator's browser.
            service_origin = f"{request.url.scheme}://{request.url.netloc}"
            is_same_origin = request.headers.get("origin", service_origin) == service_origin
            if not (is_same_origin and is_loopback(request.url.hostname or "")):
                raise HTTPException(
                    403,
                    "Without a token, only same-origin requests to localhost are accepted. Use "
                    "localhost, or start the service with a token.",
                )
        elif not (bearer and secrets.compare_digest(bearer.credentials.encode(), token.encode())):
            message = "The token is invalid." if bearer else "A bearer token is required."
            raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})

    return authorize_request


def create_app(detector: Detector, settings: ServiceSettings, token: str | None) -> FastAPI:
    """Create the application. With a `token`, /v1/score and /metrics require it."""
    metadata = detector.model.description
    app = FastAPI(
        title="PatchID",
        version=get_release(),
        description=" ".join(["Presentation attack detection for IDs.", *metadata.get_notices()]),
        # Swagger UI and ReDoc load scripts from a CDN.
        docs_url=None,
        redoc_url=None,
    )
    app.add_middleware(DrainBodyMiddleware)
    authorization = Depends(_create_authorizer(token))
    # One photo at a time on all cores minimizes the latency of each request.
    executor = ThreadPoolExecutor(max_workers=1, thread_name_prefix="score")
    pending_count = 0
    max_upload_bytes = round(settings.max_upload * 10**6)
    memory_limiter = UploadMemoryLimiter(UPLOAD_MEMORY_FACTOR * max_upload_bytes)
    metrics = ServiceMetrics(detector.model.id)
    metrics.pending_photos.set_function(lambda: pending_count)

    @app.exception_handler(HTTPException)
    async def handle_http_error(request: Request, error: HTTPException) -> Response:
        metrics.rejected_requests.labels(error.status_code).inc()
        return await http_exception_handler(request, error)

    def require_queue_capacity() -> None:
        if pending_count > settings.queue:
            raise create_overload_error()

    def assess_photo(content: bytes, heatmap: bool) -> Assessment:
        with metrics.scoring_latency.time():
            result = detector.score(content, heatmap=heatmap)
        metrics.verdicts.labels(result.verdict, result.code).inc()
        values = dict(vars(result))
        if result.heatmap:
            values["heatmap"] = base64.b64encode(encode_png(result.heatmap)).decode()
        return Assessment(**values)

    # Each route's `name` determines its OpenAPI operation id, which generated clients depend on.
    @app.post(
        "/v1/score",
        name="score",
        dependencies=[authorization],
        openapi_extra={"requestBody": _REQUEST_BODY},
        responses={
            status: {"model": ErrorResponse, "description": description}
            for status, description in _ERROR_DESCRIPTIONS.items()
        },
    )
    async def score_photo(request: Request, query: Annotated[ScoreQuery, Query()]) -> Assessment:
        """Score one photo. An unusable image gets the verdict cannot-assess, with status 200."""
        nonlocal pending_count
        validate_upload_size(int(request.headers.get("content-length", 0)), max_upload_bytes)
        require_queue_capacity()
        with memory_limiter.track_upload() as reserve_bytes:
            content = await read_upload(request, max_upload_bytes, reserve_bytes)
        if not has_image_signature(content):
            raise HTTPException(
                415,
                "The file is not a supported image. Send a JPEG, HEIC, PNG, WebP, TIFF, AVIF, BMP "
                "or PDF.",
            )
        # An upload in progress holds no queue slot, so the queue may have filled since the check.
        require_queue_capacity()
        pending_count += 1
        try:
            job = executor.submit(assess_photo, content, query.heatmap)
            return await await_or_cancel(request, job)
        finally:
            pending_count -= 1

    @app.head("/health", include_in_schema=False)
    @app.get("/health", name="health")
    async def get_health() -> HealthResponse:
        """Return 200 once the model is loaded, even under overload. No token is required."""
        return HealthResponse(
            synthetic=metadata.synthetic, model=detector.model.id, release=get_release()
        )

    @app.get("/metrics", name="prometheus", dependencies=[authorization], response_class=Response)
    async def get_metrics() -> Response:
        """Return the metrics in the Prometheus text format."""
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/", include_in_schema=False)
    async def get_review_page() -> HTMLResponse:
        nonce = secrets.token_urlsafe()
        security_policy = (
            f"default-src 'none'; script-src 'nonce-{nonce}'; style-src 'nonce-{nonce}'; "
            "img-src data: blob:; connect-src 'self'; frame-ancestors 'none'; form-action 'none'"
        )
        html = render_page(
            "patchid_client",
            "score.html",
            nonce=nonce,
            model=detector.model,
            requires_token=token is not None,
            max_upload_bytes=max_upload_bytes,
        )
        return HTMLResponse(html, headers={"Content-Security-Policy": security_policy})

    return app
