"""The pages at /approvals. `home` is the list's URL from the page at hand, so they work under any proxy's prefix."""

import time
from urllib.parse import quote

import msgspec

from toolq_core.api import Approval, Decided, HeldCalls
from toolq_core.calls import CallInfo, State
from toolq_core.text import printable, readable_code, readable_json
from toolq_gateway.connect.layout import Form, Html, Page, host_of, link_button, markup

# The pressed button's value is sent under this name.
STEP = "step"

_LONGEST_SHOWN = 100_000
_TITLES = {
    "held": "You can't decide on this call",
    "approved": "This call was approved",
    "denied": "This call was denied",
    "expired": "This call has expired",
    "withdrawn": "This call was withdrawn",
}


def sign_in(form: Form, issuer: str | None, problem: str | None = None, status: int = 200) -> Page:
    """After a problem, the issuer is made to ask who it is, or it would send back the same account."""
    field = Html('<label>Your token<input type="password" name="token" autocomplete="off" required></label>')
    with_token = form.around(field, _button("token", "Sign in with the token", is_main=not issuer))
    step = "other-account" if problem else "issuer"
    at_issuer = [form.around(_button(step, f"Sign in at {host_of(issuer)}"))] if issuer else []
    return Page(status, "Sign in to approve calls", (*_alert(problem), *at_issuer, with_token))


def listing(held: HeldCalls, home: str, form: Form, name: str, *, is_first: bool) -> Page:
    items = Html("\n".join(_item(call, home) for call in held.calls))
    nothing = "No call waits for you." if is_first else "No later call waits for you."
    parts: list[str] = [markup("<ul>\n{}\n</ul>", items) if held.calls else nothing]
    if held.next:
        parts.append(link_button(f"{home}?after={quote(held.next, safe='')}", "Later calls"))
    if not is_first:
        parts.append(_way_home(home))
    return Page(200, "Held calls", (*parts, _signed_in(name), form.around(_button("out", "Sign out", is_main=False))))


def review(approval: Approval, home: str, form: Form, name: str) -> Page:
    if not (call := approval.info) or not approval.digest:
        outcome = (_facts(call), _progress(call)) if call and approval.status == "approved" else ()
        return Page(200, _TITLES[approval.status], (approval.message, *outcome, _way_home(home)))
    text, is_whole = readable_arguments(approval)
    too_long = f"These arguments are cut short, so they can't be approved here. Use `toolq approve {call.id}`."
    controls = form.around(
        markup('<input type="hidden" name="digest" value="{}">', approval.digest),
        # In a one-line field, the Enter key would press the first button.
        Html('<label>Reason<textarea name="reason" rows="2" maxlength="500"></textarea></label>'),
        Html("<small>It is optional. The agent is told the reason for a denial.</small>"),
        *([_button("approve", "Approve")] if is_whole else []),
        _button("deny", "Deny", is_main=False),
    )
    arguments = ("It will run with exactly these arguments:",) if is_whole else _alert(too_long)
    shown = (_facts(call), *arguments, markup("<pre>{}</pre>", text), *_script(approval.script))
    return Page(200, "Approve this call?", (*shown, controls, _way_home(home), _signed_in(name)))


def _script(code: str | None) -> tuple[str, ...]:
    if code is None:
        return ()
    cut = ", of which this is only the start" if len(code) > _LONGEST_SHOWN else ""
    told = f"It is a step of this script{cut}. Your decision is about this one step:"
    return told, markup("<pre>{}</pre>", readable_code(code[:_LONGEST_SHOWN]))


def readable_arguments(approval: Approval) -> tuple[str, bool]:
    """The text to show, and whether that is all of it."""
    json = bytes(approval.arguments or b"{}")
    laid_out = json if len(json) > _LONGEST_SHOWN else msgspec.json.format(json)
    text = printable(readable_json(laid_out[:_LONGEST_SHOWN].decode(errors="ignore")))
    return text, len(laid_out) <= _LONGEST_SHOWN


def decided(outcome: Decided, home: str) -> Page:
    if not outcome.applied:
        return ending(409, "Your decision had no effect", outcome.approval.message, home)
    if outcome.approval.status == "approved":
        return ending(200, "Approved", "The call is queued to run.", home)
    return ending(200, "Denied", "The call won't run.", home)


def ending(status: int, title: str, told: str, home: str) -> Page:
    return Page(status, title, (told, _way_home(home)))


def url_of(call_id: str, home: str) -> str:
    return f"{home}/{quote(call_id, safe='')}" if call_id else home


def _item(call: CallInfo, home: str) -> Html:
    return markup(
        '<li><a href="{}"><b>{}</b><br>{}<small>Expires {} · {}</small></a>',
        url_of(call.id, home),
        call.tool,
        (call.agent or "A caller with no name") + (f", for {call.user}" if call.user else ""),
        _time_left(call),
        call.id[:8],
    )


def _facts(call: CallInfo) -> Html:
    facts = {"Tool": call.tool, "Server": call.server, "Agent": call.agent or "no name", "For": call.user}
    facts |= {"Step of": call.parent, "Retry of": call.retry_of}
    facts |= {"Expires": _time_left(call) if call.held_until else None, "Why": call.held_reason}
    rows = (markup("<dt>{}<dd>{}", name, value) for name, value in facts.items() if value)
    return markup("<dl>\n{}\n</dl>", Html("\n".join(rows)))


def _progress(call: CallInfo) -> str:
    if call.state is State.COMPLETED:
        return "It has run, and its tool reported an error." if call.is_error else "It has run."
    return f"Its state is now {call.state}" + (f", with the error {call.code}." if call.state is State.FAILED else ".")


def _time_left(call: CallInfo) -> str:
    """A page without a script doesn't know its reader's time zone."""
    minutes = int(((call.held_until or 0) / 1000 - time.time()) // 60)
    for unit, size in (("days", 1440), ("hours", 60), ("minutes", 1)):
        if minutes >= 2 * size:
            return f"in {minutes // size} {unit}"
    return "in under 2 minutes"


def _button(step: str, label: str, *, is_main: bool = True) -> Html:
    look = Html("" if is_main else ' class="other"')
    return markup('<button name="{}" value="{}"{}>{}</button>', STEP, step, look, label)


def _alert(problem: str | None) -> tuple[str, ...]:
    return (markup('<p role="alert">{}</p>', problem),) if problem else ()


def _way_home(home: str) -> Html:
    return markup('<p><a href="{}">All held calls</a></p>', home)


def _signed_in(name: str) -> Html:
    return markup("<small>You are signed in as {}.</small>", name)
