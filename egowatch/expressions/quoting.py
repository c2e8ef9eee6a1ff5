"""Quotes the expressions that error messages suggest, so that they can be pasted into a shell."""

import re
import shlex


def quote_field(field: str) -> str:
    """Return `field` as an identifier. Plain words are quoted too: `From` is a keyword."""
    return '"{}"'.format(field.replace('"', '""'))


def quote_text(text: str) -> str:
    return "'{}'".format(text.replace("'", "''"))


def quote_argument(text: str) -> str:
    """Like `shlex.quote`, but in double quotes if `text` has single ones and nothing to expand."""
    if "'" in text and not re.search(r"[$`!\\]", text):
        return '"{}"'.format(text.replace('"', '\\"'))
    return shlex.quote(text)


def format_derive_option(field: str, expression: str) -> str:
    return f"--derive {quote_argument(f'{field}={expression}')}"
