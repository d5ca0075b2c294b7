"""The TLS settings of a remote server."""

import ssl
from functools import cache, lru_cache
from pathlib import Path

from toolq_config.launch import Launch, LaunchError


def ssl_context(launch: Launch) -> ssl.SSLContext:
    tls = launch.settings.tls
    if tls.verify and not tls.ca_file and not tls.cert_file:
        return _system_context()
    paths = [launch.path(written) if written else None for written in (tls.ca_file, tls.cert_file, tls.key_file)]
    try:
        return _own_context(*paths, tls.verify, tuple(path.stat().st_ctime_ns for path in paths if path))
    except OSError as error:
        raise LaunchError(f"can't load a file under `tls`: {error.strerror or error}") from None


@lru_cache(maxsize=64)
def _own_context(
    ca_file: Path | None, cert_file: Path | None, key_file: Path | None, verify: bool, changed_at: tuple[int, ...]
) -> ssl.SSLContext:
    """A server's connections share one until a file changes, since each user may have a connection."""
    context = ssl.create_default_context(cafile=ca_file)
    if cert_file:
        context.load_cert_chain(cert_file, key_file, "")  # with no password, OpenSSL would ask on the terminal
    if not verify:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


@cache
def _system_context() -> ssl.SSLContext:
    """Shared, because loading the system's certificates holds up the event loop for a tenth of a second."""
    return ssl.create_default_context()
