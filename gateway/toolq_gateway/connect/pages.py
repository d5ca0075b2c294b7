"""The pages that a connect link leads to."""

from collections.abc import Mapping

from toolq_gateway.connect.layout import Form, Html, Page, host_of, link_button, markup
from toolq_gateway.connect.links import ConnectLink

SECRET_FIELD = "secret:"
OTHER_ACCOUNT = "other"

_ASK_AGAIN = "Go back to the application that gave it to you, and ask for a new one."


def before_sign_in(link: ConnectLink, form: Form, issuer: str) -> Page:
    first = f"First, sign in to show that you are {link.user}."
    button = form.with_button(f"Sign in at {host_of(issuer)}")
    return Page(200, f"Connect {link.server}", (_effect(link), _facts(link), first, button, _warning(link)))


def confirmation(
    link: ConnectLink, form: Form, secrets: Mapping[str, bool], *, has_login: bool, problem: str | None = None
) -> Page:
    """`secrets` says of each one that the server needs whether the user has it already."""
    alert = [markup('<p role="alert">{}</p>', problem)] if problem else []
    then = [markup("<p>Next, you will log in to {}.</p>", link.server)] if has_login else []
    fields = [_secret_field(name, is_set=is_set) for name, is_set in secrets.items()]
    button = form.with_button("Continue" if has_login else "Connect", *fields, *then)
    parts = (_effect(link), _facts(link), *alert, button, _warning(link))
    return Page(400 if problem else 200, f"Connect {link.server}", parts)


def before_login(link: ConnectLink, url: str) -> Page:
    told = f"Log in to your {link.server} account, and allow the access. You will then come back here."
    return Page(200, f"Log in to {link.server}", (_facts(link), told, link_button(url, f"Log in at {host_of(url)}")))


def connected(link: ConnectLink) -> Page:
    return Page(200, f"{link.server} is connected", (_facts(link), "You can close this page, and go back."))


def declined(link: ConnectLink) -> Page:
    told = f"The login to {link.server} was declined, so toolq has stored none. If that was a mistake, get a new link."
    return Page(200, "The login was declined", (told,))


def wrong_person(link: ConnectLink, form: Form, signed_in: str) -> Page:
    told = f"You signed in as {signed_in}, and this link is for {link.user}. Nothing was connected."
    advice = "If someone sent it to you, don't connect an account for them: they could use it as you."
    again = form.with_button("Sign in with another account", markup('<input type="hidden" name="{}">', OTHER_ACCOUNT))
    return Page(403, "This link is for someone else", (told, advice, again))


def try_again(status: int, title: str, told: str, form: Form, detail: str = "") -> Page:
    details = [markup("<small>{}</small>", detail)] if detail else []
    return Page(status, title, (told, form.with_button("Try again"), *details))


def not_set_up(detail: str) -> Page:
    told = "Please tell whoever runs this service. This is what they need to know:"
    return Page(503, "Accounts can't be connected here", (told, markup("<small>{}</small>", detail)))


def busy(status: int, detail: str) -> Page:
    told = "Open your link again in a few minutes, or ask for a new one."
    return Page(status, "That didn't work just now", (told, markup("<small>{}</small>", detail)))


INVALID = Page(404, "This link isn't valid", (f"A part of it may be missing. {_ASK_AGAIN}",))
EXPIRED = Page(410, "This link has expired", (f"A link lasts only a few minutes. {_ASK_AGAIN}",))
WITHDRAWN = Page(410, "This link no longer applies", ("Its server has been changed or removed since it was made.",))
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
    return markup(
        "<dl>\n<dt>User<dd>{}\n<dt>Server<dd>{}\n<dt>Asked by<dd>{}\n</dl>",
        link.user,
        link.server,
        link.agent or "an agent with no name",
    )


def _warning(link: ConnectLink) -> Html:
    return markup(
        "<small>Go on only if you are {0}, and asked for this yourself. Otherwise close this page. "
        "Other agents that may act for you can use the account too.</small>",
        link.user,
    )


def _secret_field(name: str, *, is_set: bool) -> Html:
    return markup(
        '<label>{0}<input type="password" name="{1}{0}" autocomplete="off"{2}></label><small>{3}</small>',
        name,
        SECRET_FIELD,
        Html("" if is_set else " required"),
        "You have set it before. Leave it empty to keep it." if is_set else "It will be stored encrypted.",
    )
