"""A notice as an HTTP request: its body, with links to the pages, and its signature."""

import hmac
import html
import os
import time
from base64 import b64encode
from datetime import UTC, datetime
from typing import NamedTuple, Self
from urllib.parse import quote

import msgspec

from toolq_broker.notices.reading import Notice
from toolq_config.fleet_settings import FleetSettings
from toolq_config.webhook_settings import Webhook
from toolq_core.network import gateway_root
from toolq_core.text import one_line

_SENTENCES = {
    "call_held": "A call of {tool} by {caller} waits for approval. {reason}",
    "call_interrupted": "A call of {tool} by {caller} was interrupted, and may have run.",
    "login_lost": "The login to {server} of {owner} is lost: {message}",
    "tools_withheld": "The pinned server {server} has new or changed tools, which are withheld: {message}",
    "server_down": "The server {server} is down: {message}",
    "server_up": "The server {server} is up again.",
}


class Sites(NamedTuple):
    """The public addresses of the pages, where they are known."""

    flower: str | None
    gateway: str | None

    @classmethod
    def of(cls, fleet: FleetSettings) -> Self:
        """`toolq up` gives its own addresses in the two variables."""
        flower = fleet.flower.url or os.environ.get("TOOLQ_FLOWER_URL")
        gateway = fleet.connect.url or (fleet.jwt and fleet.jwt.resource) or os.environ.get("TOOLQ_GATEWAY_URL")
        if not any(agent.approves for agent in (fleet.agents or {}).values()):
            gateway = None  # nobody could sign in to its page
        return cls(flower and flower.rstrip("/"), gateway and gateway_root(gateway))

    def links_for(self, notice: Notice) -> dict[str, str]:
        call = quote(notice.fields.get("callId", ""), safe="")
        links = {"url": f"{self.flower}/fleet" + (f"/calls/{call}" if call else "")} if self.flower else {}
        if self.gateway and notice.type == "call_held":
            links["approvalUrl"] = f"{self.gateway}/approvals/{call}"
        return links


def body_of(notice: Notice, webhook: Webhook, sites: Sites) -> bytes:
    text, links = _sentence(notice), sites.links_for(notice)
    if webhook.format == "slack":
        return msgspec.json.encode(_for_slack(text, links))
    timestamp = datetime.fromtimestamp(notice.time, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
    data = {**notice.fields, **links, "text": text}
    return msgspec.json.encode({"type": notice.type, "timestamp": timestamp, "data": data}, order="sorted")


def headers_for(notice: Notice, webhook: Webhook, body: bytes) -> dict[str, str]:
    """Each attempt has its own time and signature, since a receiver refuses an old one as a replay."""
    message_id, now = f"msg_{notice.id}", str(int(time.time()))
    headers = {"content-type": "application/json", "webhook-id": message_id, "webhook-timestamp": now}
    if webhook.key:
        signature = hmac.digest(webhook.key, f"{message_id}.{now}.".encode() + body, "sha256")
        headers["webhook-signature"] = f"v1,{b64encode(signature).decode()}"
    return headers


def _sentence(notice: Notice) -> str:
    fields = {"message": "the cause is unknown.", "reason": ""} | notice.fields
    agent, user = fields.get("agent", "a caller with no name"), fields.get("user")
    names = {"caller": f"{agent} for {user}" if user else agent, "owner": user or "the fleet"}
    return one_line(_SENTENCES[notice.type].format_map(fields | names), 1500)


def _for_slack(text: str, links: dict[str, str]) -> dict[str, object]:
    """Names and errors go in as plain text, so that none of them becomes a link or mentions a channel."""
    blocks: list[object] = [{"type": "section", "text": {"type": "plain_text", "text": text, "emoji": False}}]
    labels = {"approvalUrl": "Approve or deny", "url": "Open in Flower"}
    if shown := [f"<{html.escape(links[name])}|{label}>" for name, label in labels.items() if name in links]:
        blocks.append({"type": "section", "text": {"type": "mrkdwn", "text": "   ".join(shown)}})
    return {"text": html.escape(text, quote=False), "blocks": blocks}
