"""Reading one file: JSON with comments, YAML or TOML."""

import json
import re
import tomllib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, ClassVar

import yaml

from toolq_core.errors import UsageError

_JSON_STRING = r'"(?:[^"\\\n]|\\.)*+"?'
_JSON_COMMENT = re.compile(rf"({_JSON_STRING})|//[^\n]*|/\*(?s:.*?)(?:\*/|\Z)")
_JSON_TRAILING_COMMA = re.compile(rf"({_JSON_STRING})|,(?=\s*+[}}\]])")
_MOST_LEVELS = 64


class ConfigError(UsageError):
    """The config as a whole can't be used."""


class Written(float):
    """A number that remembers its spelling, so that `1.10` stays "1.10" where text is expected."""

    def __init__(self, text: str) -> None:
        self.text = text


class JavaScript(str):
    """The source of a `!!js` value. It is never evaluated."""


class Table(dict[str, Any]):
    """A mapping that knows which keys were given twice, and on which lines."""

    def __init__(self, pairs: Iterable[tuple[str, Any]], lines_of: Callable[[str], list[int]]) -> None:
        self.repeated: list[str] = []
        self.lines_of = lines_of
        for key, value in pairs:
            if key in self:
                self.repeated.append(key)
            self[key] = value


def read_document(path: Path, max_bytes: int) -> Any:
    text = _read_text(path, max_bytes)
    try:
        match path.suffix.lower():
            case ".yaml" | ".yml":
                document = yaml.load(text, _Loader)
            case ".toml":
                document = tomllib.loads(text, parse_float=Written)
            case _:
                document = _parse_json(text)
        _check_size_and_depth(document, most_values=max_bytes // 2)
    except json.JSONDecodeError as error:
        raise ConfigError(f"{path}, line {error.lineno}, column {error.colno}: {_json_advice(error)}.") from None
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        place = f", line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        is_at_placeholder = mark and text[: mark.index + 1].endswith("${")
        advice = " Inside `{…}` or `[…]`, put a text that has `${` in quotes." if is_at_placeholder else ""
        raise ConfigError(f"{path}{place}: {error.problem}.{advice}") from None
    except RecursionError:
        raise ConfigError(f"{path} nests more than {_MOST_LEVELS} levels deep.") from None
    except (ValueError, yaml.YAMLError) as error:
        raise ConfigError(f"{path}: {str(error).splitlines()[0]}.") from None
    return document


def _read_text(path: Path, max_bytes: int) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(max_bytes + 1)
        if len(content) > max_bytes:
            raise ConfigError(f"too_large: {path} is over {max_bytes:,} bytes. Split it, or see limits.configBytes.")
        text = content.decode("utf-8-sig")
    except OSError as error:
        raise ConfigError(f"Can't read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}, line {line}: this isn't UTF-8 text. Save the file as UTF-8.") from None
    if not text.strip():
        raise ConfigError(f"{path} is empty. List servers in it, under `mcpServers`.")
    return "\n".join(re.split(r"\r\n?|\n", text))


def _parse_json(text: str) -> Any:
    def blank_out(found: re.Match[str]) -> str:
        return found[1] or re.sub(r"[^\n]", " ", found[0])

    def lines_of(key: str) -> list[int]:
        spelled = re.escape(json.dumps(key, ensure_ascii=False))
        return [number for number, line in enumerate(bare.split("\n"), 1) for _ in re.findall(rf"{spelled}\s*:", line)]

    bare = _JSON_TRAILING_COMMA.sub(blank_out, _JSON_COMMENT.sub(blank_out, text))
    return json.loads(bare, parse_float=Written, object_pairs_hook=lambda pairs: Table(pairs, lines_of))


def _json_advice(error: json.JSONDecodeError) -> str:
    if error.msg.startswith("Invalid \\"):
        return "a backslash in JSON must be doubled"
    character = error.doc[error.pos : error.pos + 1]
    return error.msg.removesuffix(" at") + (f", found {character!r}" if character else ", but the file ends")


class _Loader(yaml.SafeLoader):
    """Plain data only, and none of YAML 1.1's surprises: `no`, `010` and `2025-06-18` stay as they are typed."""

    yaml_constructors: ClassVar[dict[Any, Any]] = dict(yaml.SafeLoader.yaml_constructors)

    def table(self, node: yaml.MappingNode) -> Table:
        own = [key for key, _ in node.value if isinstance(key, yaml.ScalarNode)]
        self.flatten_mapping(node)
        table = Table(
            ((str(self.construct_scalar(key)), self.construct_object(value, deep=True)) for key, value in node.value),
            lambda name: [key.start_mark.line + 1 for key in own if key.value == name],
        )
        table.repeated = [name for name in table.repeated if len(table.lines_of(name)) > 1]
        return table

    def scalar(self, node: yaml.ScalarNode) -> object:
        text: str = node.value
        if re.fullmatch(r"-?(0|[1-9]\d*)", text):
            return int(text)
        if re.fullmatch(r"-?\d+\.\d+", text):
            return Written(text)
        return {"true": True, "false": False}.get(text.lower(), text)


_Loader.add_constructor("tag:yaml.org,2002:map", _Loader.table)
_Loader.add_constructor("tag:yaml.org,2002:js", lambda _, node: JavaScript(node.value))
for _tag in ("bool", "int", "float", "timestamp", "value"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", _Loader.scalar)


def _check_size_and_depth(document: object, most_values: int) -> None:
    """Raises if the document has too many values or levels. YAML aliases can expand a small file enormously."""
    level, count = [document], 0
    for _ in range(_MOST_LEVELS):
        containers = [value for value in level if isinstance(value, dict | list)]
        count += sum(map(len, containers))
        if count > most_values:
            raise ValueError(f"its aliases expand to more than {most_values:,} values")
        level = [inner for value in containers for inner in (value.values() if isinstance(value, dict) else value)]
    if level:
        raise RecursionError
