"""Infers --entity from a sample of edge records, for `inspect` and to detect colliding ids."""

import re
import shlex
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from egowatch.config.reading import ReadSettings
from egowatch.errors import EgowatchError
from egowatch.stream.ingest.decoding.fields import resolve_layout
from egowatch.stream.ingest.decoding.records import Records

_SAMPLE_ROWS = 100_000
# Words that give a field's part in the event, or say that it is an id, but not what it names.
_ROLE_PATTERN = (
    r"from|to|src|dst|source|target|dest\w*|orig\w*|send\w*|rec[ei]\w*|bene\w*|counter\w*|other"
    r"|debt\w*|credit\w*|buyer|seller|in|out|start|end|head|tail|left|right|parent|child"
    r"|pay[eo]r|\w{2,}ee"
)
_IDENTIFIER_PATTERN = r"id|no|nr|num|number|key|name|code|hash|ref|addr|address|column|\w"
_LINKED_KINDS = frozenset({"device", "ip", "email", "phone", "card", "terminal", "cookie"})
_MIN_LINKED_VALUES = 50
_MIN_SHARED_IDS = 10
_MIN_Z_SCORE = 4.0


class _Ends(NamedTuple):
    """The `src` and `dst` fields of a sample, if their names suggest different kinds."""

    entries: tuple[str, str]
    src: pa.Array
    dst: pa.Array


def check_id_collisions(source_name: str, records: Records, settings: ReadSettings) -> None:
    """Raise if `src` and `dst` name different kinds of entity that share ids by coincidence."""
    ends = _find_differently_named_ends(records, settings)
    if ends and _are_ids_shared_by_chance(ends.src, ends.dst):
        (src_kind, src_field), (dst_kind, dst_field) = (
            entry.split("=", 1) for entry in ends.entries
        )
        same_kind = (f"account={src_field}", f"account={dst_field}")
        shared_id = ends.src.filter(pc.is_in(ends.src, ends.dst))[0]
        raise EgowatchError(
            f"{source_name}: {src_field!r} and {dst_field!r} are numbered alike, so {src_kind}"
            f" {shared_id} and {dst_kind} {shared_id} would be one node: pass"
            f" {_format_options(ends.entries)}, or if they are the same entities,"
            f" {_format_options(same_kind)}"
        )


def suggest_entities(
    records: Records, settings: ReadSettings, has_node_ids: bool
) -> tuple[str, ...]:
    """Return --entity values for the edge `records`. `settings` already maps `src` and `dst`.

    With `has_node_ids`, another table would have to name its kinds too, so the ends get kinds only
    if their ids collide.
    """
    entries: list[str] = []
    if ends := _find_differently_named_ends(records, settings):
        are_disjoint = not pc.is_in(ends.src, ends.dst).true_count
        if (are_disjoint and not has_node_ids) or _are_ids_shared_by_chance(ends.src, ends.dst):
            entries += ends.entries
    features = resolve_layout("edges", records.field_names, settings).features
    for field in features:
        values = _sample_values(records, field).drop_null()
        is_repeated_id = _MIN_LINKED_VALUES <= len(values.unique()) < len(values)
        if _infer_kind(field) in _LINKED_KINDS and is_repeated_id and not _has_role_word(field):
            entries.append(f"{_infer_kind(field)}={field}")
    return tuple(entries)


def _find_differently_named_ends(records: Records, settings: ReadSettings) -> _Ends | None:
    roles = resolve_layout("edges", records.field_names, settings).roles
    if {"src", "dst"} & settings.entity_kinds.by_role.keys() or not {"src", "dst"} <= roles.keys():
        return None
    src_field, dst_field = roles["src"][0], roles["dst"][0]
    src_kind, dst_kind = _infer_kind(src_field), _infer_kind(dst_field)
    if not src_kind or not dst_kind or src_kind == dst_kind:
        return None
    ids = pa.table({field: _sample_values(records, field) for field in (src_field, dst_field)})
    src, dst = (column.combine_chunks() for column in ids.drop_null().columns)
    return _Ends((f"{src_kind}={src_field}", f"{dst_kind}={dst_field}"), src, dst)


def _split_words(field: str) -> list[str]:
    return re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", field).lower())


def _has_role_word(field: str) -> bool:
    return any(re.fullmatch(_ROLE_PATTERN, word) for word in _split_words(field))


def _infer_kind(field: str) -> str:
    """Return the last word of `field` that says what it names: "terminal" for `to_terminal_id`."""
    pattern = f"{_ROLE_PATTERN}|{_IDENTIFIER_PATTERN}"
    nouns = [word for word in _split_words(field) if not re.fullmatch(pattern, word)]
    return nouns[-1][:32] if nouns else ""


def _sample_values(records: Records, field: str) -> pa.Array:
    columns = [cells[:_SAMPLE_ROWS].cast(pa.string()) for cells in records.get_columns([field])]
    return pc.utf8_trim_whitespace(pc.coalesce(*columns))


def _are_ids_shared_by_chance(src: pa.Array, dst: pa.Array) -> bool:
    """Whether both are serial numbers that overlap, and equal numbers do not behave as one node."""
    is_serial = pc.and_(*(pc.match_substring_regex(ids, r"^\d{1,15}$") for ids in (src, dst)))
    if 2 * is_serial.true_count <= len(src):
        return False
    numbers = np.stack([ids.filter(is_serial).cast(pa.int64()) for ids in (src, dst)])
    values, nodes = np.unique(numbers, return_inverse=True)
    nodes = nodes.reshape(numbers.shape)
    degrees = np.stack([np.bincount(end, minlength=len(values)) for end in nodes])
    is_shared = degrees.all(axis=0)
    # Long account numbers overlap far more often than their density explains.
    expected_count = np.count_nonzero(degrees, axis=1).prod() / (np.ptp(values) + 1)
    if not _MIN_SHARED_IDS <= is_shared.sum() <= 2 * expected_count + _MIN_SHARED_IDS:
        return False
    z_scores = _compute_degree_z_score(degrees[:, is_shared]), _compute_reply_z_score(nodes)
    return max(z_scores) < _MIN_Z_SCORE


def _compute_degree_z_score(degrees: np.ndarray) -> float:
    """Measure how far the numbers that often send also often receive."""
    deviations = np.log(degrees) - np.log(degrees).mean(axis=1, keepdims=True)
    scale = deviations.std(axis=1).prod() * np.sqrt(deviations.shape[1])
    return float(deviations.prod(axis=0).sum() / max(scale, 1e-9))


def _compute_reply_z_score(nodes: np.ndarray) -> float:
    """Measure how far pairs occur in both directions more often than after shuffling `dst`."""
    src, node_count = nodes[0], nodes.max() + 1
    actual_count, shuffled_count = (
        len(np.intersect1d(src * node_count + dst, (dst * node_count + src)[src < dst]))
        for dst in (nodes[1], np.random.default_rng(0).permutation(nodes[1]))
    )
    return float((actual_count - shuffled_count) / np.sqrt(2 * shuffled_count + 1))


def _format_options(entries: tuple[str, str]) -> str:
    return " ".join(f"--entity {shlex.quote(entry)}" for entry in entries)
