"""Checks that a text is one expression that depends only on its row, and finds its fields."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

from egowatch.expressions.engine import fetch_rows

Usage = Literal["number", "list"]
PLACEHOLDER_PREFIX = "egowatch_reference_"

_Node = dict[str, Any]
"""A node of the syntax tree that DuckDB's `json_serialize_sql` returns."""

_SELECT = "SELECT "
_REFUSED_CLASSES = {
    "SUBQUERY": "a subquery",
    "WINDOW": "a window function",
    "STAR": "a list of columns",
    "POSITIONAL_REFERENCE": "a column position",
    "PARAMETER": "a parameter",
}
# DuckDB gives `now` the same stability as `year`, which is deterministic in a fixed time zone.
_CONTEXT_FUNCTION_PATTERN = re.compile(
    r"(get_)?current_.*|pg_.*|now|today|ago|transaction_timestamp|txid_current|version"
)
_CLOCK_KEYWORD_PATTERN = re.compile(rb"(?i)current_(date|time|timestamp)|localtime(stamp)?")
_EQUALITY_PATTERN = re.compile(r"COMPARE_(EQUAL|NOTEQUAL|(NOT_)?(IN|DISTINCT_FROM))|nullif")
_ORDERING_PATTERN = re.compile(r"COMPARE_((LESS|GREATER)THAN.*|(NOT_)?BETWEEN)|greatest|least")
_MAX_EXACT_INTEGER = 2**53


class InvalidExpressionError(Exception):
    def __init__(self, message: str, position: int) -> None:
        """`position` is the one-based index of the character at fault."""
        super().__init__(f"at character {position}: {message}")


@dataclass(frozen=True)
class Reference:
    """One occurrence of a field in an expression."""

    field: str
    position: int
    usage: Usage | None
    """Set where text would be accepted with another meaning: '9' > '10', and '[7]'[1] is '['."""


def parse_expression(text: str) -> tuple[str, list[Reference]]:
    """Return `text` as SQL in which each reference is `PLACEHOLDER_PREFIX` and its index."""
    parser, document = _Parser(text), _serialise_expression(text)
    if document["error"] and "position" in document:
        message = (
            f"{document['error_message']}. Put text in 'single' quotes, and a field name that has"
            ' spaces or is a keyword in "double" quotes'
        )
        raise InvalidExpressionError(message, parser.get_position(int(document["position"])))
    if document["error"] or not _is_single_expression(document["statements"]):
        raise InvalidExpressionError("expected one expression, such as amount > 100", 1)
    parser.visit_node(document["statements"][0]["node"]["select_list"][0], frozenset(), None)
    sql = fetch_rows("SELECT json_deserialize_sql(?)", json.dumps(document))[0][0]
    return sql.removeprefix(_SELECT), parser.references


class _Parser:
    def __init__(self, text: str) -> None:
        self.references: list[Reference] = []
        self._sql = (_SELECT + text).encode()

    def get_position(self, byte_offset: int) -> int:
        return max(1, len(self._sql[len(_SELECT) : byte_offset + 1].decode(errors="replace")))

    def visit_node(self, node: _Node, parameters: frozenset[str], usage: Usage | None) -> None:
        """Validate `node`, and replace the references in it. `parameters` are lambdas' names."""
        position = self.get_position(node["query_location"])
        if cause := self._find_refusal_cause(node):
            raise InvalidExpressionError(cause, position)
        if node["class"] == "COLUMN_REF" and node["column_names"][0].lower() not in parameters:
            reference = Reference(".".join(node["column_names"]), position, usage)
            node["column_names"] = [f"{PLACEHOLDER_PREFIX}{len(self.references)}"]
            self.references.append(reference)
        if node.get("syntax_type") == "LAMBDA_KEYWORD":
            names = list(_iterate_children(node["lhs"])) or [node["lhs"]]
            parameters |= {name["column_names"][0].lower() for name in names}
        children = list(_iterate_children(node))
        child_usage = _infer_usage(node, children)
        for child in children:
            self.visit_node(child, parameters, child_usage)

    def _find_refusal_cause(self, node: _Node) -> str | None:
        if node["class"] in _REFUSED_CLASSES:
            return f"{_REFUSED_CLASSES[node['class']]} is not allowed"
        name, is_variable = node.get("function_name", ""), False
        if node["class"] == "COLUMN_REF":
            # The source text has the quotes that make such a keyword a field's name.
            source = self._sql[node["query_location"] :][: node["query_location_length"]]
            name = node["column_names"][0]
            is_variable = bool(_CLOCK_KEYWORD_PATTERN.fullmatch(source))
        elif node["class"] == "FUNCTION":
            if name not in _list_scalar_functions():
                return f"{name} is not a function of a single record"
            is_variable = (
                _list_scalar_functions()[name]
                or bool(_CONTEXT_FUNCTION_PATTERN.fullmatch(name))
                or (name == "age" and len(node["arguments"]) == 1)
            )
        return f"{name} is not allowed: its value can differ between runs" if is_variable else None


def _infer_usage(node: _Node, children: list[_Node]) -> Usage | None:
    """Return how `node` uses the fields among its `children`."""
    operator: str = node.get("function_name") or node["type"]
    literals = [child["literal"] for child in children if "literal" in child]
    numbers = [
        float(literal["text"]) for literal in literals if literal["kind"] in ("INTEGER", "NUMERIC")
    ]
    if operator == "ARRAY_EXTRACT" and numbers:
        return "list"
    if _ORDERING_PATTERN.fullmatch(operator) and len(numbers) == len(literals):
        return "number"
    # DuckDB would cast text to the literal's type, and '0.4' = 0 would be true. It does that
    # exactly for a long integer, which a float cannot hold.
    is_exact = bool(numbers) and max(map(abs, numbers)) < _MAX_EXACT_INTEGER
    return "number" if is_exact and _EQUALITY_PATTERN.fullmatch(operator) else None


def _iterate_children(value: Any) -> Iterator[_Node]:
    """Yield the nearest expression nodes inside `value`."""
    for item in value.values() if isinstance(value, dict) else value:
        if isinstance(item, dict) and "class" in item:
            yield item
        elif isinstance(item, dict | list):
            yield from _iterate_children(item)


def _is_single_expression(statements: list[_Node]) -> bool:
    node, plain_node = statements[0]["node"], _serialise_expression("1")["statements"][0]["node"]
    return (
        len(statements) == 1
        and all(node.get(key) == plain_node[key] for key in plain_node.keys() - {"select_list"})
        and [item["alias"] for item in node["select_list"]] == [""]
    )


def _serialise_expression(text: str) -> Any:
    return json.loads(fetch_rows("SELECT json_serialize_sql(?)", _SELECT + text)[0][0])


@cache
def _list_scalar_functions() -> dict[str, bool]:
    """Return whether each function is volatile. DuckDB checks the bodies of macros as it binds."""
    return dict(
        fetch_rows(
            "SELECT lower(function_name), bool_or(stability IS NOT DISTINCT FROM 'VOLATILE')"
            " FROM duckdb_functions() WHERE function_type IN ('scalar', 'macro') GROUP BY 1"
        )
    )
