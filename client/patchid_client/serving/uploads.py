"""Read a photo from an HTTP request into memory, within size, memory and time limits."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import Any

from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

UPLOAD_TIMEOUT_SECONDS = 30
DRAIN_TIMEOUT_SECONDS = 10


def validate_upload_size(size_bytes: int, max_bytes: int) -> None:
    if size_bytes > max_bytes:
        raise HTTPException(
            413, f"The upload exceeds the limit of {max_bytes / 10**6:g} MB. Send a smaller file."
        )


def create_overload_error() -> HTTPException:
    return HTTPException(503, "The service is overloaded. Try again.", {"Retry-After": "1"})


class UploadMemoryLimiter:
    """Bounds the total memory of concurrent uploads.

    Bytes are reserved as they arrive, not from Content-Length, so stalled uploads do not block
    other clients. It is not thread-safe: use it only on the event loop.
    """

    def __init__(self, capacity_bytes: int) -> None:
        self._available_bytes = capacity_bytes

    @contextmanager
    def track_upload(self) -> Iterator[Callable[[int], None]]:
        """Yield a function that reserves bytes or raises HTTP 503, and release them on exit."""
        reserved_bytes = 0

        def reserve_bytes(byte_count: int) -> None:
            nonlocal reserved_bytes
            if byte_count > self._available_bytes:
                raise create_overload_error()
            self._available_bytes -= byte_count
            reserved_bytes += byte_count

        try:
            yield reserve_bytes
        finally:
            self._available_bytes += reserved_bytes


async def read_upload(
    request: Request, max_bytes: int, reserve_bytes: Callable[[int], None]
) -> bytes:
    """Read the raw request body, or the single file of a multipart form.

    Raises:
        HTTPException: 400 if the upload is empty or malformed, 408 on a timeout or a disconnect,
            413 if it exceeds `max_bytes`, and any error of `reserve_bytes`.
    """

    async def stream_chunks() -> AsyncGenerator[bytes]:
        received_bytes = 0
        async for chunk in request.stream():
            received_bytes += len(chunk)
            validate_upload_size(received_bytes, max_bytes)
            reserve_bytes(len(chunk))
            yield chunk

    try:
        async with asyncio.timeout(UPLOAD_TIMEOUT_SECONDS):
            if request.headers.get("content-type", "").lower().startswith("multipart/"):
                parser = MultiPartParser(request.headers, stream_chunks())
                content = await _read_form_file(parser, max_bytes)
            else:
                content = b"".join([chunk async for chunk in stream_chunks()])
    except TimeoutError, ClientDisconnect:
        raise HTTPException(
            408, f"The upload did not complete within {UPLOAD_TIMEOUT_SECONDS} s."
        ) from None
    if not content:
        raise HTTPException(
            400, "The upload is empty. Send a photo as the body, or as the only file of a form."
        )
    return content


async def _read_form_file(parser: MultiPartParser, max_bytes: int) -> bytes:
    # Starlette writes a file that exceeds `spool_max_size` to disk.
    parser.spool_max_size, parser.max_files = max_bytes, 1
    try:
        form = await parser.parse()
    except MultiPartException, ValueError:
        raise HTTPException(400, "The form is malformed, or contains more than one file.") from None
    try:
        files = [value for value in form.values() if isinstance(value, UploadFile)]
        return b"".join([await file.read() for file in files])
    finally:
        await form.close()


async def await_or_cancel[T](request: Request, job: Future[T]) -> T:
    """Await `job`, or cancel it if the client disconnects while it is still queued."""
    result, disconnect = asyncio.wrap_future(job), asyncio.ensure_future(request.receive())
    futures: list[asyncio.Future[Any]] = [result, disconnect]
    await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)
    disconnect.cancel()
    if job.cancel():
        raise HTTPException(408, "The client disconnected before the photo was scored.")
    return await result


class DrainBodyMiddleware:
    """Sends an early error response immediately, then drains the request body before closing.

    Closing a socket with unread data sends a TCP reset, and many clients then lose the response.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        has_unread_body = scope["type"] == "http"

        async def receive_message() -> Message:
            nonlocal has_unread_body
            message = await receive()
            has_unread_body = message.get("more_body", False)
            return message

        async def send_message(message: Message) -> None:
            is_last_chunk = message["type"] == "http.response.body" and not message.get("more_body")
            if has_unread_body and is_last_chunk:
                await send({**message, "more_body": True})
                with suppress(TimeoutError):
                    async with asyncio.timeout(DRAIN_TIMEOUT_SECONDS):
                        while has_unread_body:
                            await receive_message()
                message = {"type": "http.response.body"}
            await send(message)

        await self._app(scope, receive_message, send_message)
