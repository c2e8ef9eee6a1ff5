"""The console's shared token, from the environment or from a file that may change."""

import hmac
import logging
import os
from pathlib import Path

from egowatch.errors import EgowatchError

TOKEN_VARIABLE = "EGOWATCH_CONSOLE_TOKEN"

_MIN_TOKEN_LENGTH = 16

_logger = logging.getLogger(__name__)


class SharedToken:
    def __init__(self, source: Path | str) -> None:
        """`source` is the token's file, or the token."""
        self._source = source
        self._read_valid_secret()
        self._is_valid = True

    def read_secret(self) -> bytes | None:
        """Return the current token, or None while its file is unreadable or too short."""
        try:
            secret = self._read_valid_secret()
        except (EgowatchError, OSError) as error:
            if self._is_valid:
                _logger.warning("the console accepts no token until this is corrected: %s", error)
            secret = None
        self._is_valid = secret is not None
        return secret

    def _read_valid_secret(self) -> bytes:
        text = self._source
        if isinstance(text, Path):
            text = text.read_text(encoding="utf-8-sig", errors="replace")
        if len(text.strip()) < _MIN_TOKEN_LENGTH:
            raise EgowatchError(
                f"the console's token (--token-file or {TOKEN_VARIABLE}) must have at least "
                f"{_MIN_TOKEN_LENGTH} characters"
            )
        return _encode_token(text)


def load_token(token_file: Path | None) -> SharedToken | None:
    if token_file and not token_file.is_file():
        # A pipe, such as a shell's process substitution, can be read only once.
        return SharedToken(token_file.read_text(encoding="utf-8-sig", errors="replace"))
    source = token_file or os.environ.get(TOKEN_VARIABLE)
    return SharedToken(source) if source else None


def matches_secret(candidate: str, secret: bytes) -> bool:
    return hmac.compare_digest(_encode_token(candidate), secret)


def _encode_token(text: str) -> bytes:
    return text.strip().encode(errors="surrogateescape")
