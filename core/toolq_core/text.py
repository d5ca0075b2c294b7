"""Untrusted text: finding its words, and making it safe to show."""

import html
import json
import re
from collections import deque
from collections.abc import Iterable

MASK = "***"
_MOST_TOKENS = 16
_WORD = re.compile(r"[\u3040-\u9fff]|[A-Z]+(?![^\W\d_A-Z])|[A-Z]?[^\W\d_A-Z\u3040-\u9fff]+|\d+")
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
# Python calls these printable, but they leave no mark: fillers, joiners and variation selectors.
_BLANK = re.compile("[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0\U000e0100-\U000e01ef]")
_JSON_VALUE = re.compile(r'"(?:[^"\\]++|\\.)*+"|-?[0-9][0-9.eE+-]*+')
_LONG_BASE64 = re.compile(r"[A-Za-z0-9+/]{256,}+={0,2}")
_JSON_ESCAPES = re.compile(r"\\\\|(?:\\u[0-9a-fA-F]{4})+")


def words(text: str) -> list[str]:
    """Splits text into lowercase words, also inside `getHTTPStatus` and `git_log`.

    Each Chinese or Japanese character counts as a word.
    """
    return [word.lower() for word in _WORD.findall(text)]


def printable(text: str) -> str:
    """Escapes the control characters that a terminal would act on. Line breaks and tabs stay."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def readable_json(text: str) -> str:
    """Writes JSON text with its letters as they are, in any script, and with every invisible character as an escape.

    So a person sees all that they are approving. The text may be cut short.
    """

    def unescape(found: re.Match[str]) -> str:
        return found[0] if found[0] == "\\\\" else json.dumps(json.loads(f'"{found[0]}"'), ensure_ascii=False)[1:-1]

    text = _JSON_ESCAPES.sub(unescape, text)
    return "".join(each if each.isascii() or _is_visible(each) else ascii(each)[1:-1] for each in text)


def readable_code(code: str) -> str:
    """Numbers a script's lines as its errors do, and writes every invisible character as an escape.

    With a number before each line, no part of the code can pass for the text around it.
    """
    lines = re.split(r"\r\n|\r|\n", code.rstrip("\r\n"))
    shown = ("".join(c if c == "\t" or _is_visible(c) else ascii(c)[1:-1] for c in line) for line in lines)
    width = len(str(len(lines)))
    return "\n".join(f"{number:>{width}} | {line}".rstrip() for number, line in enumerate(shown, 1))


def _is_visible(character: str) -> bool:
    return character.isprintable() and not _BLANK.match(character)


def one_line(text: str, limit: int = 2000) -> str:
    line = printable(" ".join(text[: limit * 2].split()))
    return line if len(line) <= limit else line[: limit - 1] + "…"


class Masker:
    """Replaces known secrets in a text, also where a URL, JSON or HTML has escaped some of their characters."""

    def __init__(self, secrets: Iterable[str]) -> None:
        self._secrets = tuple(secrets)
        self._tokens: deque[str] = deque(maxlen=_MOST_TOKENS)
        self._pattern = _any_of(self._secrets)

    @property
    def has_secrets(self) -> bool:
        return self._pattern is not None

    def add_token(self, token: str) -> None:
        """Masks an access token from now on. Tokens expire, so only the latest are kept."""
        if token not in self._tokens:
            self._tokens.append(token)
            self._pattern = _any_of([*self._secrets, *self._tokens])

    def __call__(self, text: str) -> str:
        return self._pattern.sub(MASK, text) if self._pattern else text

    def in_json(self, document: bytes) -> bytes:
        """Masks each value of a JSON document, and leaves it well formed. It builds no objects, to spare memory."""
        if not self._pattern:
            return document
        text = document.decode(errors="replace")
        # In a string that is itself JSON, a secret has been escaped twice, and shows only when that is decoded.
        if "\\\\" not in text and not self._pattern.search(text):
            return document
        return _JSON_VALUE.sub(self._masked_value, text).encode()

    def _masked_value(self, found: re.Match[str]) -> str:
        written = found[0]
        value = json.loads(written, strict=False) if "\\" in written else written.strip('"')
        # A short secret turns up by chance in a picture's base64, which masking would then spoil.
        if _LONG_BASE64.fullmatch(value) and not any(len(each) > 8 and each in value for each in self._secrets):
            return written
        return written if (masked := self(value)) == value else json.dumps(masked)


def _any_of(secrets: Iterable[str]) -> re.Pattern[str] | None:
    # Logs are masked a line at a time, so each line of a secret is a secret.
    lines = {line.strip() for secret in secrets for line in secret.splitlines()} - {""}
    patterns = ("".join(map(_spellings, line)) for line in sorted(lines, key=len, reverse=True))
    return re.compile("|".join(patterns)) if lines else None


def _spellings(character: str) -> str:
    """A pattern for one character. Programs differ in which characters they escape, so each may be or not."""
    if character.isascii() and character.isalnum():
        return character
    in_url = "".join(f"%{byte:02x}" for byte in character.encode(errors="surrogatepass"))
    in_json = json.dumps(character)[1:-1] if character > "\x7f" else f"\\u{ord(character):04x}"
    escapes = {in_url, in_url.replace("%", "%25"), in_json, json.dumps(character)[1:-1], "\\" + character}
    escapes |= {html.escape(character), f"&#{ord(character)};", f"&#x{ord(character):x};", character}
    escapes |= {"+"} if character == " " else set()
    return f"(?i:{'|'.join(map(re.escape, sorted(escapes, key=len, reverse=True)))})"
