"""The `webhooks` block: its settings, and each webhook with this process's variables filled in."""

import hashlib
import os
from base64 import b64decode
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal, Self, get_args
from urllib.parse import urlsplit

from pydantic import Field, model_validator

from toolq_config.urls import check_url
from toolq_config.values import Block, Text
from toolq_config.variables import Variables, has_placeholder
from toolq_core.errors import UsageError

WebhookEvent = Literal["call_held", "call_interrupted", "login_lost", "tools_withheld", "server_down", "server_up"]

_SHORTEST_SECRET_BYTES = 16


class WebhookSettings(Block):
    """A receiver that the registry tells of what needs a person."""

    url: Text
    secret: Text | None = None
    """Signs each request, as Standard Webhooks does: `whsec_` and random bytes in base64. Slack needs none."""
    events: Annotated[list[WebhookEvent], Field(min_length=1)] = list(get_args(WebhookEvent))
    format: Literal["standard", "slack"] = "standard"
    """With `slack`, the body is a message for one of Slack's incoming webhooks."""

    @model_validator(mode="after")
    def _can_be_used(self) -> Self:
        if not has_placeholder(self.url):
            check_url(self.url, "streamable-http")
        if self.secret is None and self.format == "standard":
            raise ValueError(
                "needs a `secret`, by which its receiver can tell that a request is toolq's. "
                "For Slack, set `format: slack` instead"
            )
        if self.secret is not None and not has_placeholder(self.secret):
            _signing_key(self.secret)
        return self


@dataclass(frozen=True)
class Webhook:
    name: str  # safe to show
    url: str = field(repr=False)
    key: bytes | None = field(repr=False)
    events: frozenset[str]
    format: str

    @property
    def id(self) -> str:
        """It outlasts a change of the secret or the events, so that the notices which wait are still sent."""
        return hashlib.sha256(self.url.encode()).hexdigest()[:16]


def resolve_webhooks(written: list[WebhookSettings], folder: Path) -> list[Webhook]:
    """Raises `UsageError`, without quoting a URL or a secret."""
    webhooks: list[Webhook] = []
    for number, settings in enumerate(written):
        variables = Variables(os.environ, folder)
        url, secret = variables.expand(settings.url).strip(), settings.secret and variables.expand(settings.secret)
        try:
            if variables.missing:
                raise ValueError(f"set the variable {min(variables.missing)} in the registry's environment")
            if any(url == other.url for other in webhooks):
                raise ValueError("an earlier webhook has this `url`; give that one all the `events`")
            check_url(url, "streamable-http")
            key = None if secret is None else _signing_key(secret)
        except ValueError as error:
            raise UsageError(f"webhooks.{number}: {error}") from None
        name = f"{number} ({urlsplit(url).hostname})"
        webhooks.append(Webhook(name, url, key, frozenset(settings.events), settings.format))
    return webhooks


def _signing_key(secret: str) -> bytes:
    encoded = secret.strip().removeprefix("whsec_").rstrip("=")
    with suppress(ValueError):
        if len(key := b64decode(encoded + "=" * (-len(encoded) % 4), validate=True)) >= _SHORTEST_SECRET_BYTES:
            return key
    raise ValueError("`secret` must be random bytes in base64. Make one with `echo whsec_$(openssl rand -base64 24)`")
