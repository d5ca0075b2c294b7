"""What a dry run says of a call."""

from typing import Any, Literal

import msgspec


class Forecast(msgspec.Struct, rename="camel"):
    """What would happen to a call, as far as the catalog and the policy tell.

    Attributes:
        outcome: `run`, `held` or `refused`. It is `unknown` if it depends on what only a worker knows.
        reason: Why it would be held or refused, or what its outcome depends on.
        code: The code of the error with which it would be refused.
        arguments: The arguments with their conversions and defaults, unless it would be refused. A gateway leaves out
            the fixed ones, and elsewhere a fixed secret is a placeholder.
        caveats: What a dry run can't know, and may give the real call another outcome.
    """

    outcome: Literal["run", "held", "refused", "unknown"]
    reason: str | None = None
    code: str | None = None
    arguments: dict[str, Any] | None = None
    caveats: list[str] = []
