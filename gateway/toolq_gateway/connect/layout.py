"""The gateway's pages share this frame, style, headers and forms. They have no script, and load nothing."""

import base64
import hashlib
from html import escape
from typing import NamedTuple
from urllib.parse import parse_qsl, urlsplit

from toolq_gateway.reply import Reply

FORM_TOKEN = "form"

_LONGEST_FORM = 256 * 1024
_STYLE = """
:root { color-scheme: light dark; font: 1rem/1.5 system-ui, sans-serif }
main { max-width: 30rem; margin: 2.5rem auto; padding: 0 .75rem; overflow-wrap: anywhere }
h1 { font-size: 1.5rem; line-height: 1.25 }
dl { padding: .75rem .75rem .25rem }
dl, input, textarea, pre, li a { border: 1px solid #888; border-radius: .4rem }
dt { font-size: .85rem }
dd { margin: 0 0 .5rem }
dd, label { font-weight: 600 }
label { display: block; margin-top: 1rem }
input, textarea, button, .button { display: block; box-sizing: border-box; width: 100%; padding: .7rem; font: inherit }
button, .button { margin: 1.5rem 0; border: 0; border-radius: .4rem; background: #1d5bc6; color: #fff;
  font-weight: 600; text-align: center; text-decoration: none; cursor: pointer }
[role=alert] { padding-left: .75rem; border-left: .25rem solid #d33 }
button.other { border: 1px solid #888; background: none; color: inherit }
pre { padding: .75rem; white-space: pre-wrap; font-size: .875rem }
ul { padding: 0; list-style: none }
li a { display: block; margin: .75rem 0; padding: .75rem 1rem; color: inherit; text-decoration: none }
small { display: block; opacity: .8 }
"""
_STYLE_DIGEST = base64.b64encode(hashlib.sha256(_STYLE.encode()).digest())
# There is no `form-action`, because Chromium applies it to the redirects that follow, and an issuer's aren't known.
_POLICY = b"default-src 'none'; style-src 'sha256-%b'; base-uri 'none'; frame-ancestors 'none'" % _STYLE_DIGEST
HEADERS = [
    (b"content-security-policy", _POLICY),
    (b"x-frame-options", b"DENY"),
    (b"referrer-policy", b"no-referrer"),
    (b"cache-control", b"no-store"),
    (b"x-robots-tag", b"noindex"),
]


class Html(str):
    """Markup. Any other text is escaped on its way into a page."""

    __slots__ = ()


def markup(template: str, *values: str) -> Html:
    return Html(template.format(*(value if isinstance(value, Html) else escape(value) for value in values)))


class Page(NamedTuple):
    status: int
    title: str
    parts: tuple[str, ...] = ()  # plain text becomes a paragraph
    location: str | None = None

    def render(self) -> bytes:
        body = "\n".join(part if isinstance(part, Html) else markup("<p>{}</p>", part) for part in self.parts)
        return markup(
            '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n'
            '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
            "<title>{0}</title>\n<style>{1}</style>\n<main>\n<h1>{0}</h1>\n{2}\n</main>\n</html>\n",
            self.title,
            Html(_STYLE),
            Html(body),
        ).encode()

    async def send(self, reply: Reply) -> None:
        if self.location:
            reply.headers.append((b"location", self.location.encode()))
        await reply.finish_with("text/html; charset=utf-8", self.render(), self.status)


class DeadEnd(Exception):
    """Ends a request with a page that says why it can't go on."""

    def __init__(self, page: Page) -> None:
        self.page = page


class Form(NamedTuple):
    action: str
    token: str  # only this browser's pages have it

    def with_button(self, label: str, *fields: Html) -> Html:
        return self.around(*fields, markup("<button>{}</button>", label))

    def around(self, *parts: Html) -> Html:
        opening = markup(
            '<form method="post" action="{}">\n<input type="hidden" name="{}" value="{}">',
            self.action,
            FORM_TOKEN,
            self.token,
        )
        return Html("\n".join([opening, *parts, "</form>"]))


async def read_form(reply: Reply) -> dict[str, str]:
    if (body := await reply.read_body(_LONGEST_FORM)) is None:
        raise DeadEnd(
            Page(413, "That is too much text", ("Nothing was stored. Go back, and check what you have pasted.",))
        )
    return dict(parse_qsl(body.decode(errors="replace"), keep_blank_values=True))


def redirect(url: str) -> Page:
    return Page(303, "Continue", (link_button(url, "Continue"),), url)


def link_button(url: str, label: str) -> Html:
    return markup('<a class="button" href="{}">{}</a>', url, label)


def host_of(url: str) -> str:
    return urlsplit(url).netloc.rpartition("@")[2]
