"""A plugin that keeps credentials out of results, and so out of Redis and out of a model's context.

plugins:
  - {use: "plugins.mask_secrets:setup", config: {patterns: ["acme_[0-9a-f]{32}"]}}
"""

import re

import toolq

KNOWN_SHAPES = [
    r"\bgh[pousr]_[A-Za-z0-9]{36,}",  # GitHub
    r"\bAKIA[0-9A-Z]{16}\b",  # AWS
    r"\bxox[abprs]-[A-Za-z0-9-]{10,}",  # Slack
    r"-----BEGIN [A-Z ]*PRIVATE KEY-----[A-Za-z0-9+/=\s]*-----END [A-Z ]*PRIVATE KEY-----",
]


def setup(scope: toolq.PluginScope, config: dict) -> None:
    secret = re.compile("|".join([*KNOWN_SHAPES, *config.get("patterns", [])]))

    def mask(value):
        match value:
            case str():
                return secret.sub("[masked]", value)
            case list():
                return [mask(item) for item in value]
            case {"type": "image" | "audio"}:
                return value  # base64, in which a match is an accident
            case dict():
                return {key: mask(item) for key, item in value.items()}
        return value

    scope.after(lambda call, result: mask(result))
