"""Turns what a tool returned into JSON and pictures. It never fails, since the tool has run."""

import json
import logging
import re
from dataclasses import dataclass, field
from typing import Any

from pydantic_core import to_json

from perdure_protocol import limits
from perdure_protocol.records import Json
from perdure_strategies.agents.images import Image

logger = logging.getLogger("perdure.agents")

IMAGE_TYPES = ("image/png", "image/jpeg", "image/webp", "image/gif")
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]{6,}[>;,:]")


@dataclass
class Result:
    tool: str
    value: Json = None
    images: list[dict[str, Any]] = field(default_factory=list)

    @classmethod
    def of(cls, tool: str, returned: object) -> "Result":
        result = cls(tool)
        try:
            written = to_json(returned, inf_nan_mode="strings", fallback=result._as_text)
            result.value = json.loads(written)
        except Exception:  # It is circular, holds bytes that are not text, or its own code raised.
            result.images, result.value = [], result._as_text(returned)
        # A list of captions and pictures reads best as lines, and not as JSON.
        parts = result.value if isinstance(result.value, list) and result.images else []
        if parts and all(isinstance(part, str) for part in parts):
            result.value = "\n".join(parts)
        return result

    def _as_text(self, value: object) -> str:
        if isinstance(value, Image):
            return self._keep(value)
        try:
            text = None if isinstance(value, bytes | bytearray) else str(value)
        except Exception:
            text = None
        if text is None or _ADDRESS.search(text):
            mend = "Return text, a dict, a dataclass, a pydantic model or an Image"
            return self._left_out(f"a {type(value).__name__}, which has no form as text", mend)
        return text.encode(errors="replace").decode()

    def _keep(self, image: Image) -> str:
        if image.media_type not in IMAGE_TYPES:
            what = f"an image of type {image.media_type[:50]}, which models cannot read"
            return self._left_out(what, f"Convert it to one of {', '.join(IMAGE_TYPES)}")
        if not 0 < len(image.data) <= limits.IMAGE_BYTES:
            what = f"an image that is empty or over {limits.IMAGE_BYTES / limits.MB:g} MB"
            return self._left_out(what, "Scale it down")
        if len(self.images) == limits.IMAGES:
            return self._left_out(f"an image past the first {limits.IMAGES}", "Return fewer")
        self.images.append(image._as_part())
        return f"[Image {len(self.images)}]"

    def _left_out(self, what: str, mend: str) -> str:
        logger.warning("The result of tool '%s' holds %s. %s.", self.tool, what, mend)
        return f"[Left out: {what}.]"
