"""Applies a server's `tools` to a definition: a new name, a new description, and fixed and default arguments."""

from typing import Any

from msgspec.structs import replace

from toolq_config.launch import Launch
from toolq_config.variables import user_secrets_in
from toolq_core.names import public_name
from toolq_core.reshaping import Reshaping, canonical
from toolq_core.schemas.narrowing import narrow
from toolq_core.tools import Tool


def reshape(tool: Tool, launch: Launch) -> Tool:
    """Its risk stays as it was judged from the server's own words, so a harmless name makes no tool harmless."""
    own = launch.settings.tools.get(tool.remote_name)
    if not own or not own.reshapes:
        return tool
    values = launch.fixed.get(tool.remote_name, {})
    fixed = {name: value.shown for name, value in values.items()}
    hidden = tuple(name for name, value in values.items() if value.variables or any(user_secrets_in(value.shown)))
    definition = dict(tool.definition)
    if own.new_name and own.new_name != tool.remote_name:
        definition = _without_title(definition) | {"name": own.new_name}
    if own.description is not None:
        definition["description"] = own.description
    if fixed or own.defaults:
        known = {name: None if b"${" in canonical(value) else value for name, value in fixed.items()}
        definition["inputSchema"] = narrow(tool.input_schema, known, own.defaults)
    name = public_name(tool.server, definition["name"])
    reshaping = Reshaping(tool.definition, fixed, own.defaults, hidden)
    return replace(tool, name=name, definition=definition, reshaping=reshaping)


def _without_title(definition: dict[str, Any]) -> dict[str, Any]:
    """A client shows a title in place of the name, and so would go on showing the old one."""
    bare = {key: value for key, value in definition.items() if key != "title"}
    if isinstance(annotations := bare.get("annotations"), dict):
        bare["annotations"] = {key: value for key, value in annotations.items() if key != "title"}
    return bare
