"""The TLS settings of a remote server."""

import ssl
from functools import cache

from toolq_config.launch import Launch, LaunchError


def ssl_context(launch: Launch) -> ssl.SSLContext:
    tls = launch.settings.tls
    if tls.verify and not tls.ca_file and not tls.cert_file:
        return _system_context()
    try:
        context = ssl.create_default_context(cafile=tls.ca_file and launch.path(tls.ca_file))
        if tls.cert_file:
            # Without a password, OpenSSL would ask for one on the terminal.
            context.load_cert_chain(launch.path(tls.cert_file), tls.key_file and launch.path(tls.key_file), "")
    except OSError as error:
        raise LaunchError(f"can't load a file under `tls`: {error.strerror or error}") from None
    if not tls.verify:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


@cache
def _system_context() -> ssl.SSLContext:
    """Shared, because loading the system's certificates holds up the event loop for a tenth of a second."""
    return ssl.create_default_context()
