import subprocess
import sys

PROGRAM = """
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from toolq_broker import tracing

print(trace._TRACER_PROVIDER, tracing.is_on())
trace.set_tracer_provider(provider := TracerProvider())
print(trace._TRACER_PROVIDER is provider, tracing.is_on())
"""


def test_opentelemetry_still_keeps_its_provider_where_the_quick_check_looks():
    assert subprocess.check_output([sys.executable, "-c", PROGRAM], text=True) == "None False\nTrue True\n"
