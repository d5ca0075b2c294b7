"""`toolq backup` and `toolq restore`"""

from contextlib import aclosing
from pathlib import Path
from typing import Annotated

import typer

from toolq_broker.redis.link import Link
from toolq_cli import options
from toolq_cli.output import clock, print_json, print_text, say
from toolq_cli.target import OUTAGE_SECONDS, Target, with_target
from toolq_core.names import operator_name

app = typer.Typer()

File = Annotated[Path, typer.Argument(metavar="FILE")]


@app.command()
@with_target
async def backup(target: Target, path: File, as_json: options.Json = False) -> None:
    """Write the fleet's calls, keys, catalog, skills and audit trail to one file. The fleet may be running."""
    from toolq_broker.backup.saving import back_up
    from toolq_cli.stack.redis_alone import address_of

    async with (
        address_of(target, may_be_new=False) as address,
        aclosing(Link(address, outage_timeout=OUTAGE_SECONDS)) as link,
    ):
        counts = (await back_up(link, path)).counts
        if not link.celery:
            say("warning: TOOLQ_CELERY_URL isn't set, so the backup has none of Celery's waiting messages or chords.")
    calls, keys = counts.get("calls", 0) + counts.get("messages", 0), counts.get("keys", 0)
    if as_json:
        print_json({"calls": calls, "keys": keys})
    else:
        print_text(f"Saved the fleet in {path}. Calls: {calls:,}. Idempotency keys: {keys:,}.")


@app.command()
@with_target
async def restore(
    target: Target,
    path: File,
    stopped: Annotated[
        bool,
        typer.Option("--stopped", help="The old fleet had been stopped before the backup, and has run no call since."),
    ] = False,
    partitions: Annotated[
        int | None, typer.Option(min=1, max=256, help="On a Cluster. By default the old Cluster's number, or 16.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Load a backup into an empty Redis or Cluster, or into the data folder of a stack that isn't running.

    An unrepeatable call that was open may have run since, so it comes back interrupted, unless --stopped is given.
    """
    from toolq_broker.backup import restoring
    from toolq_cli.stack.redis_alone import address_of

    with restoring.checked(path, was_stopped=stopped) as saved:
        async with address_of(target, may_be_new=True) as address:
            verdicts = await restoring.restore(address, saved, partitions=partitions, by=operator_name())
    taken_at, still_open, interrupted = saved.summary.taken_at / 1000, verdicts["open"], verdicts["interrupted"]
    if as_json:
        print_json({"takenAt": taken_at, "open": still_open, "interrupted": interrupted})
    else:
        print_text(f"Restored the backup of {clock(taken_at)}. Calls that go on: {still_open:,}.")
        if interrupted:
            print_text(f"Calls that may have run since: {interrupted:,}. See `toolq calls --state interrupted`.")
    say(
        f"warning: Calls and idempotency keys since {clock(taken_at)} are forgotten. "
        "A call that repeats such a key will run again."
    )
    if saved.summary.counts.get("credentials") and not stopped:
        say(
            "warning: Logins and secrets are as they were then, and need the TOOLQ_SECRET_KEY of that time. "
            "One that was removed since is back, and a login that was refreshed since may be lost."
        )
