"""Signs the assertions with which a client that has a private key proves itself to its issuer (RFC 7523)."""

import secrets
import time
from functools import lru_cache
from pathlib import Path

import jwt
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.hazmat.primitives.serialization import load_pem_private_key
from mcp.client.oauth import AssertionProvider

from toolq_config.launch import Launch, LaunchError

_LIFE_SECONDS = 300
_ALGORITHM_OF_CURVE = {"secp256r1": "ES256", "secp384r1": "ES384", "secp521r1": "ES512"}

_Key = rsa.RSAPrivateKey | ec.EllipticCurvePrivateKey


def assertion_provider(launch: Launch) -> AssertionProvider | None:
    """Returns None if the server's client has no key. The SDK's own signer can't name a key's id."""
    oauth = launch.settings.oauth
    if not oauth or not oauth.private_key_file:
        return None
    path = launch.path(oauth.private_key_file)
    _current_key(path)  # so that a bad file is reported as that, and not as a failure of the issuer

    async def sign(issuer: str) -> str:
        key, algorithm = _current_key(path)
        now = int(time.time())
        claims = {"iss": oauth.client_id, "sub": oauth.client_id, "aud": issuer, "jti": secrets.token_urlsafe()}
        headers = {"kid": oauth.key_id} if oauth.key_id else None
        return jwt.encode(claims | {"iat": now, "exp": now + _LIFE_SECONDS}, key, algorithm, headers)

    return sign


def _current_key(path: Path) -> tuple[_Key, str]:
    try:
        return _parse(path.read_bytes())
    except OSError as error:
        raise LaunchError(f"can't read `oauth.privateKeyFile`: {error.strerror or error}") from None
    except (ValueError, TypeError, UnsupportedAlgorithm):
        raise LaunchError("`oauth.privateKeyFile` must hold an RSA or ECDSA key in PEM, with no password") from None


@lru_cache(maxsize=64)
def _parse(pem: bytes) -> tuple[_Key, str]:
    """Returns the key and its algorithm. Checking an RSA key is slow, and each user's connection needs it."""
    key = load_pem_private_key(pem, None)
    if isinstance(key, rsa.RSAPrivateKey):
        return key, "RS256"
    if isinstance(key, ec.EllipticCurvePrivateKey) and key.curve.name in _ALGORITHM_OF_CURVE:
        return key, _ALGORITHM_OF_CURVE[key.curve.name]
    raise ValueError("another kind of key")
