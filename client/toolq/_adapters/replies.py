"""A call's result or its error, in the parts that a framework hands to a model."""

import base64
import re
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec

from toolq_core.accounts import advice_to_models
from toolq_core.errors import KeyConflict, LoginRequired, SessionLost, ToolqError
from toolq_core.results import Result
from toolq_core.tools import Tool

# A vendor refuses a whole request for an image of another type, and the image would stay in the history.
_IMAGE_TYPES = ("image/gif", "image/jpeg", "image/png", "image/webp")
_ADVICE_TO_PEOPLE = re.compile(r" (Start a new session, |Check its effects, then `toolq retry`).*")


class Image(NamedTuple):
    media_type: str
    data: bytes

    @property
    def base64(self) -> str:
        return base64.b64encode(self.data).decode()


class ToolReply(NamedTuple):
    text: str  # empty only if there are images
    is_error: bool = False
    images: tuple[Image, ...] = ()
    structured: Any = None

    @property
    def value(self) -> Any:
        """The structured result if the text is just its JSON, and otherwise the text, which may have been cut."""
        with suppress(ValueError, RecursionError):
            if self.structured is not None and msgspec.json.decode(self.text) == self.structured:
                return self.structured
        return self.text


def from_result(result: Result, tool: Tool) -> ToolReply:
    if result.is_error:
        return ToolReply(result.text, is_error=True)
    blocks = [(block, _image_in(block)) for block in result.content]
    images = tuple(image for _, image in blocks if image)
    rest = Result(result.raw | {"content": [block for block, image in blocks if not image]}, tool.summary)
    has_text = not images or rest.content or rest.structured is not None
    return ToolReply(rest.text if has_text else "", images=images, structured=result.structured)


def _image_in(block: object) -> Image | None:
    match block:
        case {"type": "image", "mimeType": kind, "data": str(data)} | {
            "type": "resource",
            "resource": {"mimeType": kind, "blob": str(data)},
        } if kind in _IMAGE_TYPES and data:
            with suppress(ValueError):
                return Image(kind, base64.b64decode("".join(data.split()), validate=True))
    return None


def from_error(error: ToolqError, *, is_repeatable: bool) -> ToolReply:
    cause = _ADVICE_TO_PEOPLE.sub("", error.message)
    if isinstance(error, SessionLost):
        advice = "The tool didn't run. The next call starts afresh, so first repeat the steps that built up the state."
    elif isinstance(error, LoginRequired) and error.login_url and not error.may_have_run:
        advice = f"The tool didn't run. {advice_to_models(error.login_url if error.is_url_for_models else None)}"
    elif not (error.may_have_run or isinstance(error, KeyConflict)):
        advice = "The tool didn't run."
    elif is_repeatable:
        advice = "This tool is safe to call again."
    else:
        advice = (
            "The tool may have run. Don't call it again until you have checked whether it took effect. "
            f"If you can't check, tell the user, and give them the call's id: {error.call_id}."
        )
    wait = f" Wait {error.retry_after:g} s before you try again." if error.retry_after else ""
    return ToolReply(f"Error ({error.code}): {cause}\n{advice}{wait}", is_error=True)
