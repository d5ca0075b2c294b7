"""nginx in front of gateways, or of Flower."""

from contextlib import contextmanager

from tests.support.harness import is_listening
from tests.support.ports import free_port
from tests.support.processes import Process
from tests.support.programs import debian_program
from tests.support.waiting import until


@contextmanager
def nginx(folder, port, blocks):
    """Runs it with these blocks inside `http`, one of which listens on the port."""
    folders = "".join(f"{kind}_temp_path {folder};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    (settings := folder / "nginx.conf").write_text(
        f"daemon off; master_process off; pid {folder}/nginx.pid; events {{}}"
        f"http {{ access_log off; {folders} {blocks} }}"
    )
    with Process([debian_program("nginx"), "-e", "stderr", "-c", settings], folder / "nginx.log"):
        until(lambda: is_listening(port))
        yield


@contextmanager
def balancer(folder, *gateways, spare=None):
    """Yields the URL of /mcp. The gateways take turns, and `spare` is used only when they are gone."""
    port = free_port()
    upstreams = [f"server 127.0.0.1:{each.port};" for each in gateways]
    upstreams += [f"server 127.0.0.1:{spare.port} backup;"] if spare else []
    blocks = (
        f"upstream gateways {{ {''.join(upstreams)} }}"
        f"server {{ listen 127.0.0.1:{port}; location / {{"
        "proxy_pass http://gateways; proxy_http_version 1.1; proxy_set_header Host $host; } }"
    )
    with nginx(folder, port, blocks):
        yield f"http://127.0.0.1:{port}/mcp"
