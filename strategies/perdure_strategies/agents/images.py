"""Defines `Image`, which a tool returns for its model to look at."""

import base64
from typing import Any


class Image:
    """A picture in a tool's result, as in `Image(path.read_bytes(), "image/png")`."""

    # Not a dataclass, which pydantic would take apart before `results` could find it.
    def __init__(self, data: bytes, media_type: str) -> None:
        self.data, self.media_type = bytes(memoryview(data)), str(media_type).lower()

    def __repr__(self) -> str:
        return f"<Image {self.media_type}, {len(self.data)} bytes>"

    def _as_part(self) -> dict[str, Any]:
        """The picture as a part of a message's content."""
        url = f"data:{self.media_type};base64,{base64.b64encode(self.data).decode()}"
        return {"type": "image_url", "image_url": {"url": url}}
