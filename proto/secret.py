"""The cluster's secret, which workers and stores demand of every caller.

It travels in the environment, because any local user can read a command line.
"""

import hmac
import os

from .errors import UserError

SECRET_VARIABLE = "KVLANE_SECRET"


def cluster_secret() -> str:
    if not (secret := os.environ.get(SECRET_VARIABLE, "").strip()):
        raise UserError(f"{SECRET_VARIABLE} is not set. Set it to the cluster's secret.")
    return secret


def derived(secret: str, purpose: bytes) -> bytes:
    """A credential for one purpose, which tells nothing of the secret."""
    return hmac.digest(secret.encode(), purpose, "sha256")


def bearer(token: str) -> bytes:
    """The value of an Authorization header."""
    return b"Bearer " + token.encode()
