"""Running scripts in a test's fleet."""

from textwrap import dedent

from tests.support.waiting import until
from toolq_core.calls import step_id
from toolq_core.names import RUN_SCRIPT


def start_with_scripts(fleet, servers, *, workers=1, scripts=(), **settings):
    fleet.start(servers, workers=workers, scripts=dict(scripts), **settings).wait_for("scripts", workers)
    return fleet


def submit(client, code, **options):
    return client.submit(RUN_SCRIPT, {"code": dedent(code).strip()}, **options)


def run(client, code, **options):
    return submit(client, code, **options).result()


def value_of(result):
    assert not result.is_error, result.text
    return result.structured["result"]


def failure_of(result):
    assert result.is_error, result.text
    return result.structured


def step_of(fleet, script, number):
    return fleet.operator.get(step_id(script.id, script.info().created, number))


def waiting_at(fleet, tag, code, client=None, **options):
    """A script that has left its worker, and whose step with this tag has reached its server."""
    script = submit(client or fleet.client, code, **options)
    until(lambda: fleet.runs(tag) and script.state() == "waiting")
    return script
