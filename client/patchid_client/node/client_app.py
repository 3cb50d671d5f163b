"""The ClientApp: routes Flower messages to handlers, and keeps local errors from the server."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from flwr.app import Context, Error, Message, RecordDict
from flwr.clientapp import ClientApp

from patchid_client.node.request_handler import RequestHandler
from patchid_client.node.site_directory import SiteDirectory
from patchid_common.errors import PatchIDError, RequestRejectedError
from patchid_common.io.console import logger
from patchid_common.protocol import messages
from patchid_common.protocol.messages import SerializedRequest
from patchid_common.protocol.requests import RequestType

type MessageHandler = Callable[[Message, Context], RecordDict]


def create_client_app(
    handle_request: Callable[[SerializedRequest, Context], bytes],
    handle_flower_message: MessageHandler,
) -> ClientApp:
    """Build a ClientApp from handlers for PatchID's requests and Flower's standard messages."""
    client_app = ClientApp()

    def handle_patchid_message(message: Message, context: Context) -> RecordDict:
        request = messages.unpack_request(message.content)
        return messages.pack_reply(handle_request(request, context))

    client_app.train()(partial(_create_reply, handle_flower_message))
    client_app.evaluate()(partial(_create_reply, handle_flower_message))
    for request_type in RequestType:
        category, action = request_type.split(".")
        getattr(client_app, category)(action)(partial(_create_reply, handle_patchid_message))
    return client_app


def create_error_reply(message: Message, error: RequestRejectedError) -> Message:
    return Message(Error(code=0, reason=f"{error.code}: {error}"), reply_to=message)


def _create_reply(handler: MessageHandler, message: Message, context: Context) -> Message:
    try:
        return Message(handler(message, context), reply_to=message)
    except RequestRejectedError as error:
        return create_error_reply(message, error)
    except Exception as error:
        # Flower would send the exception's text to the server, including any file names.
        is_expected = isinstance(error, PatchIDError | OSError)
        logger.error("Failed to handle a request: %s", error, exc_info=not is_expected)
        generic = RequestRejectedError("The site failed. See its local log.", code="site-error")
        return create_error_reply(message, generic)


def _handle_deployed_request(request: SerializedRequest, context: Context) -> bytes:
    site = SiteDirectory(Path(str(context.node_config["site-directory"])))
    return RequestHandler(site).handle(request)


def _reject_flower_message(message: Message, context: Context) -> RecordDict:
    raise RequestRejectedError(
        "The site handles only the requests of `patchid server`, which its policy covers.",
        code="unsupported-message",
    )


app = create_client_app(_handle_deployed_request, _reject_flower_message)
