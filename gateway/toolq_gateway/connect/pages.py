"""The pages that a connect link leads to. They have no script, and load nothing."""

import base64
import hashlib
from collections.abc import Mapping
from html import escape
from typing import NamedTuple
from urllib.parse import urlsplit

from toolq_gateway.connect.links import ConnectLink

FORM_TOKEN = "form"
SECRET_FIELD = "secret:"
OTHER_ACCOUNT = "other"

_STYLE = """
:root { color-scheme: light dark; font: 1rem/1.5 system-ui, sans-serif }
main { max-width: 30rem; margin: 2.5rem auto; padding: 0 .75rem; overflow-wrap: anywhere }
h1 { font-size: 1.5rem; line-height: 1.25 }
dl { padding: .75rem .75rem .25rem }
dl, input { border: 1px solid #888; border-radius: .4rem }
dt { font-size: .85rem }
dd { margin: 0 0 .5rem }
dd, label { font-weight: 600 }
label { display: block; margin-top: 1rem }
input, button, .button { display: block; box-sizing: border-box; width: 100%; padding: .7rem; font: inherit }
button, .button { margin: 1.5rem 0; border: 0; border-radius: .4rem; background: #1d5bc6; color: #fff;
  font-weight: 600; text-align: center; text-decoration: none; cursor: pointer }
[role=alert] { padding-left: .75rem; border-left: .25rem solid #d33 }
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
_ASK_AGAIN = "Go back to the application that gave it to you, and ask for a new one."


class Html(str):
    """Markup. Any other text is escaped on its way into a page."""

    __slots__ = ()


def _html(template: str, *values: str) -> Html:
    return Html(template.format(*(value if isinstance(value, Html) else escape(value) for value in values)))


class Page(NamedTuple):
    status: int
    title: str
    parts: tuple[str, ...] = ()  # plain text becomes a paragraph
    location: str | None = None

    def render(self) -> bytes:
        body = "\n".join(part if isinstance(part, Html) else _html("<p>{}</p>", part) for part in self.parts)
        return _html(
            '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n'
            '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
            "<title>{0}</title>\n<style>{1}</style>\n<main>\n<h1>{0}</h1>\n{2}\n</main>\n</html>\n",
            self.title,
            Html(_STYLE),
            Html(body),
        ).encode()


class DeadEnd(Exception):
    """Ends a request with a page that says why it can't go on."""

    def __init__(self, page: Page) -> None:
        self.page = page


class Form(NamedTuple):
    action: str
    token: str  # only this browser's pages have it

    def with_button(self, label: str, *fields: Html) -> Html:
        opening = _html(
            '<form method="post" action="{}">\n<input type="hidden" name="{}" value="{}">',
            self.action,
            FORM_TOKEN,
            self.token,
        )
        return Html("\n".join([opening, *fields, _html("<button>{}</button>\n</form>", label)]))


def redirect(url: str) -> Page:
    return Page(303, "Continue", (_button(url, "Continue"),), url)


def before_sign_in(link: ConnectLink, form: Form, issuer: str) -> Page:
    first = f"First, sign in to show that you are {link.user}."
    button = form.with_button(f"Sign in at {_host(issuer)}")
    return Page(200, f"Connect {link.server}", (_effect(link), _facts(link), first, button, _warning(link)))


def confirmation(
    link: ConnectLink, form: Form, secrets: Mapping[str, bool], *, has_login: bool, problem: str | None = None
) -> Page:
    """`secrets` says of each one that the server needs whether the user has it already."""
    alert = [_html('<p role="alert">{}</p>', problem)] if problem else []
    then = [_html("<p>Next, you will log in to {}.</p>", link.server)] if has_login else []
    fields = [_secret_field(name, is_set=is_set) for name, is_set in secrets.items()]
    button = form.with_button("Continue" if has_login else "Connect", *fields, *then)
    parts = (_effect(link), _facts(link), *alert, button, _warning(link))
    return Page(400 if problem else 200, f"Connect {link.server}", parts)


def before_login(link: ConnectLink, url: str) -> Page:
    told = f"Log in to your {link.server} account, and allow the access. You will then come back here."
    return Page(200, f"Log in to {link.server}", (_facts(link), told, _button(url, f"Log in at {_host(url)}")))


def connected(link: ConnectLink) -> Page:
    return Page(200, f"{link.server} is connected", (_facts(link), "You can close this page, and go back."))


def declined(link: ConnectLink) -> Page:
    told = f"The login to {link.server} was declined, so toolq has stored none. If that was a mistake, get a new link."
    return Page(200, "The login was declined", (told,))


def wrong_person(link: ConnectLink, form: Form, signed_in: str) -> Page:
    told = f"You signed in as {signed_in}, and this link is for {link.user}. Nothing was connected."
    advice = "If someone sent it to you, don't connect an account for them: they could use it as you."
    again = form.with_button("Sign in with another account", _html('<input type="hidden" name="{}">', OTHER_ACCOUNT))
    return Page(403, "This link is for someone else", (told, advice, again))


def try_again(status: int, title: str, told: str, form: Form, detail: str = "") -> Page:
    details = [_html("<small>{}</small>", detail)] if detail else []
    return Page(status, title, (told, form.with_button("Try again"), *details))


def not_set_up(detail: str) -> Page:
    told = "Please tell whoever runs this service. This is what they need to know:"
    return Page(503, "Accounts can't be connected here", (told, _html("<small>{}</small>", detail)))


def busy(status: int, detail: str) -> Page:
    told = "Open your link again in a few minutes, or ask for a new one."
    return Page(status, "That didn't work just now", (told, _html("<small>{}</small>", detail)))


INVALID = Page(404, "This link isn't valid", (f"A part of it may be missing. {_ASK_AGAIN}",))
EXPIRED = Page(410, "This link has expired", (f"A link lasts only a few minutes. {_ASK_AGAIN}",))
WITHDRAWN = Page(410, "This link no longer applies", ("Its server has been changed or removed since it was made.",))
TOO_LARGE = Page(413, "That is too much text", ("Nothing was stored. Go back, and check what you have pasted.",))
USED = Page(
    410,
    "This link has been used",
    (f"A link works only once. {_ASK_AGAIN}", "If you didn't use it yourself, tell whoever runs that application."),
)
OTHER_BROWSER = Page(
    403,
    "This browser didn't start this",
    ("Nothing was connected. Open your own link, stay in one browser to the end, and allow this site's cookie.",),
)


def _effect(link: ConnectLink) -> str:
    return f"This lets {link.agent or 'an agent'} use your {link.server} account whenever it acts for {link.user}."


def _facts(link: ConnectLink) -> Html:
    return _html(
        "<dl>\n<dt>User<dd>{}\n<dt>Server<dd>{}\n<dt>Asked by<dd>{}\n</dl>",
        link.user,
        link.server,
        link.agent or "an agent with no name",
    )


def _warning(link: ConnectLink) -> Html:
    return _html(
        "<small>Go on only if you are {0}, and asked for this yourself. Otherwise close this page. "
        "Other agents that may act for you can use the account too.</small>",
        link.user,
    )


def _secret_field(name: str, *, is_set: bool) -> Html:
    return _html(
        '<label>{0}<input type="password" name="{1}{0}" autocomplete="off"{2}></label><small>{3}</small>',
        name,
        SECRET_FIELD,
        Html("" if is_set else " required"),
        "You have set it before. Leave it empty to keep it." if is_set else "It will be stored encrypted.",
    )


def _button(url: str, label: str) -> Html:
    return _html('<a class="button" href="{}">{}</a>', url, label)


def _host(url: str) -> str:
    return urlsplit(url).netloc.rpartition("@")[2]
