"""Shorthand for the rules that tests put in a config."""


def having(**properties):
    return {"properties": properties, "required": list(properties)}


def at_most(maximum, name="count"):
    return having(**{name: {"type": "number", "maximum": maximum}})


def rule(then="deny", tools=("*__echo", "*__typed"), **conditions):
    return {"tools": list(tools), "then": then, **conditions}
