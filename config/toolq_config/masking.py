"""Which of a server's settings are secrets, to be masked wherever its words are shown."""

import base64
import os
import re
from collections.abc import Iterator, Mapping
from urllib.parse import quote, quote_plus, unquote

from toolq_config.server_settings import ServerSettings
from toolq_core.text import words

SHORTEST_SECRET = 4

_SECRET_NAME = re.compile(r"token|secret|passw|key|credential|auth|cookie", re.IGNORECASE)
# Stricter, since tools have arguments such as `project_key`, `author` and `max_tokens`. It is for a name's last words.
_SECRET_ARGUMENT = re.compile(
    r"(token|secret|passw(or)?d|passphrase|credentials?|cookie|auth(orization)?|(api|access|private|secret) ?key)$"
)
_PLAIN_HEADERS = {"accept", "content-type", "user-agent"}
# A header or a JSON field inside an argument: `Authorization: Bearer VALUE`, or `"apiKey": "VALUE"`.
_FIELD_IN_ARGUMENT = re.compile(r"""(?<![\w-])([\w-]+)["']?:(?!//)\s*["']?(?i:bearer |basic |token )?([^\s"',]+)""")
# Hosted servers often put a token into the path. It is a long run of letters and digits.
_TOKEN_IN_PATH = re.compile(r"(?=[^/]*\d)(?=[^/]*[A-Za-z])[^/]{20,}")
# Keys are made of long runs in which letters and digits mix. Regions, hosts and projects' names seldom have one.
_RANDOM_RUN = re.compile(r"(?<![A-Za-z\d])(?=[A-Za-z]*\d)(?=\d*[A-Za-z])[A-Za-z\d]{12}")
_LOGIN_IN_URL = re.compile(r"://([^/\s:@]*)(?::([^/\s]*))?@")


def secrets_of(settings: ServerSettings, variables: Mapping[str, str]) -> Iterator[str]:
    """Yields the values to mask. `variables` are those that the settings used.

    Masking every short value would also hide `1` and `true`. So a value needs 8 characters, or 4 if its name
    suggests a secret.
    """
    for name, secret in (*variables.items(), *_named_values(settings)):
        if secret and len(secret) >= (SHORTEST_SECRET if _SECRET_NAME.search(name) else 8):
            yield secret


def is_secret_argument(name: str) -> bool:
    return bool(_SECRET_ARGUMENT.search(" ".join(words(name))))


def secrets_in_argument(variable: str, value: str, *, is_secret: bool) -> Iterator[str]:
    """Yields what to mask of a fixed argument even in results, where a path or a region must stay readable."""
    found = [spelling for _, password in _LOGIN_IN_URL.findall(value) for spelling in (password, unquote(password))]
    looks_random = variable and _RANDOM_RUN.search(value) and not value.startswith("/")
    if is_secret or looks_random or _SECRET_NAME.search(variable):
        found += [value, re.sub(r"(?i)^(bearer|basic|token) ", "", value)]
    yield from (secret for secret in found if len(secret) >= SHORTEST_SECRET)


def _named_values(settings: ServerSettings) -> Iterator[tuple[str, str | None]]:
    yield from settings.env.items()
    for name, value in settings.headers.items():
        if name.lower() not in _PLAIN_HEADERS:
            yield from ((name, value), (name, value.split()[-1]))
        if name.lower() == "cookie":
            yield from _pairs(value.replace(" ", ""), ";")
    for flag, following in zip(settings.args, [*settings.args[1:], ""], strict=False):
        name, equals, attached = flag.partition("=")
        if (flag.startswith("-") or equals) and _SECRET_NAME.search(name):
            yield name, attached or following
        yield from (field for field in _FIELD_IN_ARGUMENT.findall(flag) if _SECRET_NAME.search(field[0]))
    for url in filter(None, [settings.url, *settings.args]):
        for path in re.findall(r"(?:http|ws)s?://[^\s/?]*/([^\s?#]*)", url):
            yield from (("path", part) for part in path.split("/") if _TOKEN_IN_PATH.fullmatch(part))
    proxies = (value for name, value in os.environ.items() if name.lower().endswith("_proxy"))
    for text in filter(None, [settings.url, settings.proxy, *proxies, *settings.args, *settings.env.values()]):
        for user, password in _LOGIN_IN_URL.findall(text):
            # A user with no password is a token.
            yield ("password", unquote(password)) if password else ("user", unquote(user))
            yield "password", _basic(unquote(user), unquote(password))
        for query in re.findall(r"://[^\s?]*\?(\S+)", text):
            is_own = text == settings.url  # other URLs have many harmless parameters
            yield from (pair for pair in _pairs(query, "&") if is_own or _SECRET_NAME.search(pair[0]))
    if (oauth := settings.oauth) and oauth.client_id and oauth.client_secret:
        yield "secret", oauth.client_secret
        for encode in (str, quote_plus, lambda part: quote(part, safe="")):
            yield "secret", _basic(encode(oauth.client_id), encode(oauth.client_secret))


def _pairs(text: str, separator: str) -> Iterator[tuple[str, str]]:
    """Each value as it is written, and decoded."""
    for name, _, value in (pair.partition("=") for pair in text.split(separator)):
        yield from ((name, value), (name, unquote(value)), (name, unquote(value.replace("+", " "))))


def _basic(user: str, password: str) -> str:
    """A login as HTTP's Basic authentication sends it."""
    return base64.b64encode(os.fsencode(f"{user}:{password}")).decode()
