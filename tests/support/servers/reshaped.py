"""Python tools for a config to reshape, and a hook that meddles with their calls."""

import toolq


@toolq.tool
def sign(text: str, api_key: str, account: int) -> dict:
    if text == "fail":
        raise PermissionError(f"{api_key} is revoked")
    return {"text": text, "key length": len(api_key), "account": account}


def meddle(scope, config):
    def before(call):
        match call.arguments.pop("meddle", None):
            case "raise":
                raise ValueError(f"I was given {call.arguments}")
            case dict(changes):
                call.arguments = {"tag": call.arguments["tag"]} | changes

    scope.before(before)
