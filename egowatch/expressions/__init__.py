"""Users' SQL expressions, evaluated by DuckDB. DuckDB is imported when the first one is parsed."""

from egowatch.expressions.evaluation import Expression, ExpressionTypeError, TextKind
from egowatch.expressions.quoting import (
    format_derive_option,
    quote_argument,
    quote_field,
    quote_text,
)

__all__ = [
    "Expression",
    "ExpressionTypeError",
    "TextKind",
    "format_derive_option",
    "quote_argument",
    "quote_field",
    "quote_text",
]
