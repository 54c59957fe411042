"""Serves Temporal's codec protocol, with which its UI and CLI show encrypted runs."""

from typing import Any, Literal
from urllib.parse import urlsplit

from fastapi import APIRouter
from google.protobuf.json_format import MessageToDict, ParseDict, ParseError
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send
from temporalio.api.common.v1 import Payloads

from perdure.api.access import OPERATE
from perdure.api.backend import Behind
from perdure_protocol.errors import InvalidValue, Unavailable

# The codec decrypts anything under these keys, in any namespace, so the view role is not enough.
router = APIRouter(prefix="/codec", tags=["Codec"], dependencies=[OPERATE])


@router.post("/{action}")
async def transcode(
    backend: Behind, action: Literal["decode", "encode"], body: dict[str, Any]
) -> dict[str, Any]:
    """Takes and gives `{"payloads": [...]}`, in protobuf's JSON."""
    try:
        payloads = list(ParseDict(body, Payloads(), ignore_unknown_fields=True).payloads)
    except ParseError as error:
        raise InvalidValue(f"Those are not Temporal's payloads: {str(error)[:200]}") from None
    if codec := backend.client.temporal.data_converter.payload_codec:
        try:
            payloads = await (codec.decode if action == "decode" else codec.encode)(payloads)
        except Unavailable as error:  # The payload is at fault, so a retry would not help.
            raise InvalidValue(str(error)) from None
    return {"payloads": [MessageToDict(payload) for payload in payloads]}


class CodecCors:
    """Lets the pages of Temporal's UI call the codec, and nothing else."""

    def __init__(self, app: ASGIApp, temporal_ui: str) -> None:
        parts = urlsplit(temporal_ui)
        self._app = app
        self._shared = CORSMiddleware(
            app,
            allow_origins=[f"{parts.scheme}://{parts.netloc}"],
            allow_methods=["POST"],
            allow_headers=["Authorization", "Authorization-Extras", "X-Namespace"],
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_codec = scope.get("path", "").startswith(f"{router.prefix}/")
        await (self._shared if is_codec else self._app)(scope, receive, send)
