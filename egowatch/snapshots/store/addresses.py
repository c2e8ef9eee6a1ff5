"""Addresses of stores and catalogues, which may contain a password or a key."""

import re

from egowatch.errors import EgowatchError

_ADDRESS = re.compile(r"(?P<scheme>\w+://)(?:[^@/?#]*@)?(?P<location>[^@?#]*)(?:\?[^@#]*)?")


def redact_address(address: str, option: str) -> str:
    """Return `address` without its credentials and query, for use in messages.

    An ambiguous address is rejected without being quoted, since any part of it could be a secret.
    """
    if match := _ADDRESS.fullmatch(address):
        return match["scheme"] + match["location"]
    raise EgowatchError(
        f"{option} is not a well-formed address: inside a name, password or key, "
        "write @ as %40, / as %2F, ? as %3F and # as %23"
    )
