"""Where a browser finds Flower. It reads Flower's variables without loading Flower, so `toolq up` can use it."""

import os


def url_prefix() -> str:
    """Empty, or a path with no slash at its end."""
    return f"/{os.environ.get('FLOWER_URL_PREFIX', '').strip('/')}".rstrip("/")


def flower_url(host: str, port: int) -> str:
    """This address leads to the Fleet tab."""
    scheme = "https" if os.environ.get("FLOWER_CERTFILE") else "http"
    return f"{scheme}://{f'[{host}]' if ':' in host else host}:{port}{url_prefix()}"
