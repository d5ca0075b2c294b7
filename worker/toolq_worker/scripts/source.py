"""What a script's text says about its calls, without running it. Where the text leaves a doubt, this says nothing.

It uses only the standard library, because it is also run as a program: the code on stdin, and its reading on stdout.
"""

import ast
import builtins
import json
import re
import sys
import textwrap
import warnings
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

# It stands for a value that only running the script gives. As a key, it stands for any further keys.
UNKNOWN = "\0unknown"

_OPENING = r"""(?:\b(?P<prefix>[rRbBuUfF]{1,2}))?(?P<quote>'{3}|"{3}|'|")"""
_STRING_OR_COMMENT = re.compile(rf"#[^\n]*|{_OPENING}")
_IN_A_FIELD = re.compile(rf"[{{}}]|{_OPENING}")
_FILE = "toolq-script"
_FENCED = re.compile(r"(\s*)```\w*[ \r]*(\n.*)```\s*", re.DOTALL)
_FROM_JSON = {"true": "True", "false": "False", "null": "None"}

warnings.filterwarnings("ignore", module=_FILE)  # such as that about "\d", which would reach the worker's log


class WrittenCall(NamedTuple):
    line: int
    function: str
    positional: list[Any]  # the values, with UNKNOWN for each part that isn't literal
    named: dict[str, Any]


class Reading(NamedTuple):
    calls: list[WrittenCall]
    mistakes: list[tuple[int, str]]  # those that the text alone shows, by their lines
    may_catch_errors: bool


def unwrapped(code: str) -> str:
    """Takes off a Markdown fence, and an indent that all lines share. Each line keeps its number."""
    if fenced := _FENCED.fullmatch(code):
        code = fenced[1] + fenced[2]
    return code if re.search(r"^\S", code, re.MULTILINE) else textwrap.dedent(code)


def read(code: str, functions: Collection[str]) -> Reading:
    """`functions` are the names that make a step."""
    if not (tree := _parse(code)):
        return Reading([], [], False)
    script = _Script(code, tree, functions)
    return Reading(script.calls(), list(script.mistakes()), script.may_catch_errors)


class _Script:
    def __init__(self, code: str, tree: ast.Module, functions: Collection[str]) -> None:
        self._words = Counter(re.findall(r"\w+", code))  # also those in f-strings, which the tree may lack
        self._nodes = list(ast.walk(tree))
        self._may_hide_bindings = code.count(":=") > sum(isinstance(node, ast.NamedExpr) for node in self._nodes)
        self._bindings = Counter(name for node in self._nodes for name in _bound_by(node))
        self._functions = {name for name in functions if not self._bindings[name]}

    @property
    def may_catch_errors(self) -> bool:
        return any(isinstance(node, ast.ExceptHandler) for node in self._nodes)

    def calls(self) -> list[WrittenCall]:
        """In the order of the text. One with `*` or `**` among its own arguments is left out."""
        found = []
        for node in self._nodes:
            if isinstance(node, ast.Call) and (function := _name_of(node.func)) in self._functions:
                named = {each.arg: _value_of(each.value) for each in node.keywords if each.arg}
                if len(named) == len(node.keywords) and not any(isinstance(each, ast.Starred) for each in node.args):
                    found.append(WrittenCall(node.lineno, function, list(map(_value_of, node.args)), named))
        return sorted(found, key=lambda call: call.line)

    def mistakes(self) -> Iterator[tuple[int, str]]:
        for line, name in self._unawaited():
            yield line, f"`{name}(...)` lacks its `await`. Write `(await {name}(...))`."
        for name, line in self._undefined().items():
            yield line, f"NameError: name {name[:200]!r} is not defined.{_advice_on(name[:200])}"
        for node in self._nodes:
            match node:
                case ast.Call(function, _, [ast.keyword("return_exceptions")]) if (
                    _name_of(function) == "asyncio.gather"
                ):
                    yield node.lineno, "gather() has no `return_exceptions`. Gather `try_call`s, which don't raise."

    def _undefined(self) -> dict[str, int]:
        """The first line that reads each name which nothing in the script defines."""
        if self._bindings["*"] or self._words["NameError"] or self._may_hide_bindings:
            return {}
        # The sandbox doesn't evaluate annotations.
        hints = (getattr(node, field, None) for node in self._nodes for field in ("annotation", "returns"))
        in_hints = {inner for hint in hints if hint for inner in ast.walk(hint)}
        known = {*self._bindings, *self._functions, *dir(builtins)}
        names = (node for node in self._nodes if isinstance(node, ast.Name) and node not in in_hints)
        # A leading underscore covers the sandbox's own names, and the one that stands for an f-string.
        lines = sorted((name.lineno, name.id) for name in names if name.id not in known and name.id[0] != "_")
        return {name: line for line, name in reversed(lines)}

    def _unawaited(self) -> Iterator[tuple[int, str]]:
        """The line and the name of each call of an async function whose value is dropped, or used as its result."""
        own = (node.name for node in self._nodes if isinstance(node, ast.AsyncFunctionDef) and not node.decorator_list)
        awaitable = {*self._functions, "asyncio.gather", *(name for name in own if self._bindings[name] == 1)}
        indexed = {_name_of(inner) for node in self._nodes if (inner := _indexed_by(node))}
        for node in self._nodes:
            match node:
                case ast.Expr(value):
                    misused: ast.expr | None = value
                case ast.Assign([ast.Name(variable)], value):
                    is_taken_for_the_result = variable in indexed and self._bindings[variable] == 1
                    misused = value if is_taken_for_the_result or self._words[variable] == 1 else None
                case _:
                    misused = _indexed_by(node)
            if isinstance(misused, ast.Call) and (name := _name_of(misused.func)) in awaitable:
                yield misused.lineno, name


def _parse(code: str) -> ast.Module | None:
    """None if this Python can't read it. The sandbox has a parser of its own, which knows newer syntax."""
    code = re.sub(r"\r\n?", "\n", code.removeprefix("\ufeff"))
    with suppress(SyntaxError, ValueError, RecursionError, MemoryError):
        try:
            return ast.parse(code, _FILE)
        except SyntaxError:
            return ast.parse(_without_f_strings(code), _FILE)
    return None


def _without_f_strings(code: str) -> str:
    """Puts a name in the place of each. Models write `f"{row["id"]}"`, which only Python 3.12 and later can parse."""
    pieces, position = [], 0
    while start := _STRING_OR_COMMENT.search(code, position):
        end = _end_of_string(code, start) if start["quote"] else start.end()
        text = code[start.start() : end]
        is_f_string = "f" in (start["prefix"] or "").lower()
        pieces += [
            code[position : start.start()],
            'f"""{_}' + "\n" * text.count("\n") + '""" ' if is_f_string else text,
        ]
        position = end
    return "".join([*pieces, code[position:]])


def _end_of_string(code: str, start: re.Match[str]) -> int:
    has_fields = "f" in (start["prefix"] or "").lower()
    marks, position = re.compile(rf"\\[^{{]|{start['quote']}" + r"|\{\{?" * has_fields), start.end()
    while (mark := marks.search(code, position)) and mark[0] != start["quote"]:
        position, depth = mark.end(), int(mark[0] == "{")
        while depth and (inner := _IN_A_FIELD.search(code, position)):
            position = _end_of_string(code, inner) if inner["quote"] else inner.end()
            depth += (inner[0] == "{") - (inner[0] == "}")
    if not mark:
        raise SyntaxError
    return mark.end()


def _bound_by(node: ast.AST) -> list[str]:
    match node:
        case ast.Name(name, ast.Store()) | ast.arg(name) | ast.FunctionDef(name) | ast.AsyncFunctionDef(name):
            return [name]
        case ast.ClassDef(name) | ast.ExceptHandler(name=str(name)) | ast.MatchAs(name=str(name)):
            return [name]
        case ast.MatchStar(name=str(name)) | ast.MatchMapping(rest=str(name)):
            return [name]
        case ast.alias(name, asname):
            return [asname or name.partition(".")[0]]
    return [parameter.name for parameter in getattr(node, "type_params", ())]


def _advice_on(undefined: str) -> str:
    if undefined in _FROM_JSON:
        return f" Write `{_FROM_JSON[undefined]}`."
    if undefined.startswith("mcp__"):
        return f' Write `await call("{undefined}", {{...}})`.'
    return f" Did you forget to import {undefined!r}?" if undefined in sys.stdlib_module_names else ""


def _indexed_by(node: ast.AST) -> ast.expr | None:
    """The `x` of `x[key]` or `x.get`."""
    match node:
        case ast.Subscript(inner) | ast.Attribute(inner, "get"):
            return inner
    return None


def _name_of(function: ast.expr) -> str:
    match function:
        case ast.Name(name):
            return name
        case ast.Attribute(ast.Name(module), name):
            return f"{module}.{name}"
    return ""


def _value_of(node: ast.expr) -> Any:
    match node:
        case ast.Constant(None | bool() as constant):
            return constant
        case ast.Constant(str(text)) if not re.search("[\ud800-\udfff]", text):
            return text
        case ast.Constant(int() | float() as number) if abs(number) < 2**63:
            return number
        case ast.UnaryOp(ast.USub(), ast.Constant(int() | float() as number)) if abs(number) < 2**63:
            return -number
        case ast.List(items) | ast.Tuple(items) if not any(isinstance(item, ast.Starred) for item in items):
            return list(map(_value_of, items))
        case ast.Dict(keys, values):
            return _dict_of([UNKNOWN if key is None else _value_of(key) for key in keys], values)
    return UNKNOWN


def _dict_of(keys: list[Any], values: list[ast.expr]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in zip(keys, values, strict=True):
        if isinstance(key, str) and key != UNKNOWN:
            found[key] = _value_of(value)
        else:
            found = {UNKNOWN: UNKNOWN}  # it may add any key, and replace any value so far
    return found


if __name__ == "__main__":
    json.dump(read(sys.stdin.buffer.read().decode(), sys.argv[1:]), sys.stdout)
