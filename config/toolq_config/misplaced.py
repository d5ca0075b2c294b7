"""Guards that are written under the wrong key. An unknown key is only a warning, but these calls would go unguarded.

They are known by their shape, since other clients have a `rules` and a `tools` of their own.
"""


def misplaced_guard(key: str, value: object) -> str | None:
    """Returns the error for a key that isn't a setting, if it holds a rule or a fixed argument."""
    if any(map(_is_rule, value if isinstance(value, list) else [value])):
        return f"`{key}` is not a setting here; a rule goes under `agents.NAME.rules`"
    if _fixes_an_argument({key: value}, levels=3):
        return f"`{key}` is not a setting here; a fixed argument goes under `mcpServers.NAME.tools.TOOL.fixed`"
    return None


def _is_rule(value: object) -> bool:
    return isinstance(value, dict) and "then" in value and ("when" in value or "unless" in value)


def _fixes_an_argument(table: object, levels: int) -> bool:
    if not levels or not isinstance(table, dict):
        return False
    return isinstance(table.get("fixed"), dict) or any(_fixes_an_argument(each, levels - 1) for each in table.values())
