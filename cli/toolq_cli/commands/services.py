"""Commands that run until they are stopped."""

from pathlib import Path
from typing import Annotated

import typer
from typer.core import TyperCommand

from toolq_broker import tracing
from toolq_broker.redis.discovery import DataFolder
from toolq_broker.redis.link import Link
from toolq_cli import garbage, options
from toolq_cli.logs import start_logging
from toolq_cli.target import Target, with_target
from toolq_core.errors import UsageError
from toolq_core.names import checked_name

app = typer.Typer()


class _WithTrailingCommand(TyperCommand):
    def parse_args(self, ctx: typer.Context, args: list[str]) -> list[str]:  # type: ignore[override]
        split = args.index("--") if "--" in args else len(args)
        ctx.meta["command"] = args[split + 1 :]
        return super().parse_args(ctx, args[:split])


@app.command(cls=_WithTrailingCommand)
@with_target
def up(
    target: Target,
    context: typer.Context,
    configs: options.Configs,
    port: Annotated[int, typer.Option(min=0, max=65535, help="The gateway's; 0 picks a free one.")] = 8720,
    flower_port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")] = 5555,
    workers: Annotated[int, typer.Option(min=1, max=64, help="Each hosts every server.")] = 1,
) -> None:
    """Run a whole stack on this machine: Redis (unless one is given), the registry, workers, a gateway and Flower.

    With `-- COMMAND...`: wait until every server has connected or failed once, run the command with
    TOOLQ_REDIS_URL and TOOLQ_GATEWAY_URL set, stop everything, and exit with its status.
    """
    import anyio

    from toolq_cli.stack.stack import Plan, run_stack
    from toolq_config.loading import load

    start_logging("error")
    plan = Plan(load(configs), target, port, flower_port, workers, context.meta["command"])
    raise typer.Exit(anyio.run(run_stack, plan))


@app.command()
@with_target
def worker(
    target: Target,
    configs: options.Configs,
    server: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Host only these; repeatable.")] = None,
    name: Annotated[str | None, typer.Option(help="Its Celery node name.")] = None,
    processes: Annotated[int, typer.Option(min=1, max=256, help="Run this many workers, to use several cores.")] = 1,
    log_level: options.LogLevel = "info",
) -> None:
    """Run one Celery worker that hosts a pool for each server.

    SIGTERM drains it, and SIGHUP reloads the config.
    """
    from toolq_config.loading import load

    start_logging(log_level)
    config, address = load(configs), target.address
    if processes == 1:
        from toolq_worker.celery.worker import run_worker

        target.export_data_dir()
        tracing.configure("worker")
        return run_worker(config, address, only=server or (), name=name)
    import anyio

    from toolq_cli.stack.worker_group import run_worker_group

    # Pass the URL in the environment: on a command line, other users could read its password.
    given = {"REDIS_URL": target.redis, "NAMESPACE": target.namespace, "DATA_DIR": target.data_dir}
    environment = {f"TOOLQ_{variable}": value for variable, value in given.items() if value is not None}
    environment["TOOLQ_LOG_LEVEL"] = log_level
    raise typer.Exit(anyio.run(run_worker_group, config, server or (), name, processes, environment))


@app.command()
@with_target
def registry(
    target: Target,
    configs: options.Configs,
    default_history: Annotated[Path | None, typer.Option(hidden=True, help="For `toolq up`.")] = None,
    log_level: options.LogLevel = "info",
) -> None:
    """Run the registry, which publishes the catalog and keeps the history. Several may run; one leads."""
    import anyio

    from toolq_config.loading import load
    from toolq_registry.service import run_registry

    start_logging(log_level)
    anyio.run(run_registry, load(configs), target.address, default_history, backend_options={"use_uvloop": True})


@app.command()
@with_target
def gateway(
    target: Target,
    configs: Annotated[list[Path] | None, typer.Argument(metavar="[CONFIG]...", help="For the agents' tokens.")] = None,
    host: Annotated[str, typer.Option(help="Beyond loopback, every request needs a token.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65535)] = 8720,
    allow_host: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Beside loopback; repeatable.")] = None,
    allow_origin: Annotated[list[str] | None, typer.Option(metavar="URL", help="Let its pages in; repeatable.")] = None,
    tls_cert: Annotated[Path | None, typer.Option(metavar="FILE", help="Serve HTTPS with this PEM chain.")] = None,
    tls_key: Annotated[Path | None, typer.Option(metavar="FILE", help="Its key, if in a file of its own.")] = None,
    stdio: Annotated[bool, typer.Option("--stdio", help="Serve one client, on stdin and stdout.")] = False,
    agent: Annotated[str | None, typer.Option(metavar="NAME", help="With --stdio.")] = None,
    user: Annotated[str | None, typer.Option(metavar="NAME", help="With --stdio: act for this user.")] = None,
    server: Annotated[str | None, typer.Option(metavar="NAME", help="With --stdio: stand in for one server.")] = None,
    log_level: options.LogLevel = "info",
) -> None:
    """Serve the fleet as one MCP endpoint: /mcp is all of it, and /mcp/SERVER one server."""
    import anyio

    from toolq_config.loading import load
    from toolq_gateway import service
    from toolq_gateway.access import Access
    from toolq_gateway.fleet import Fleet
    from toolq_gateway.tls import server_context

    start_logging(log_level)
    if (agent or server) and not stdio:
        raise UsageError("--agent and --server go with --stdio. Over HTTP, the token and the path name them.")
    if user is not None and not stdio:
        raise UsageError("--user goes with --stdio. Over HTTP, the token or the request names the user.")
    if (tls_cert or tls_key) and (stdio or not tls_cert):
        raise UsageError("--tls-cert and --tls-key don't go with --stdio." if stdio else "--tls-key needs --tls-cert.")
    tls = server_context(tls_cert, tls_key) if tls_cert else None
    tracing.configure("gateway")
    config = load(configs) if configs else None
    fleet = Fleet(Link(target.address, outage_timeout=service.OUTAGE_SECONDS))
    if stdio:
        user = None if user is None else checked_name("user", user)
        anyio.run(service.serve_stdio, fleet, config, options.checked_agent(agent or None), user, server)
    else:
        access = Access(host, port, allow_host or (), allow_origin or (), has_tls=tls is not None)
        anyio.run(service.serve_http, fleet, config, access, host, port, tls, backend_options={"use_uvloop": True})


@app.command()
@with_target
def flower(
    target: Target,
    host: Annotated[str, typer.Option(help="Beyond loopback it needs FLOWER_BASIC_AUTH.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65535)] = 5555,
    log_level: options.LogLevel = "info",
) -> None:
    """Run Flower, set up for this fleet."""
    from toolq_dashboard.flower import run_flower

    start_logging(log_level)
    garbage.collect_promptly()  # each task that Flower drops is a reference cycle
    run_flower(target.address, host, port, target.history_url)


@app.command("redis-url")
def redis_url(data_dir: options.DataDir = None) -> None:
    """Print the local stack's Redis URL, with its password, for Celery producers."""
    print(DataFolder(data_dir).running().redis_url)
