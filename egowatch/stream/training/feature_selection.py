"""Chooses a bounded set of node features for training, when the fields give too many."""

import math
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from egowatch.models.relevance import compute_relevance
from egowatch.snapshots.ego import EgoGraphs
from egowatch.snapshots.events import TableName
from egowatch.snapshots.features.declarations import build_group_key
from egowatch.snapshots.features.fields import BLOCK_SIZE
from egowatch.snapshots.features.request import FeatureOutput
from egowatch.snapshots.graph_loader import HistoricalEgoGraphs

MAX_FIELD_FEATURES = 256
"""Bounds the memory of the training examples, which have a value per feature and member."""

_MAX_UNRANKED_FEATURES = 128  # among more, irrelevant ones make the network overfit
_MIN_RELEVANCE = 15.0
_MIN_RANKED_FEATURES = 16  # kept even if not relevant alone, since they may be in combination
_MAX_SAMPLE_CELLS = 32_000_000
_MAX_SAMPLE_ROWS = 20_000
_MIN_CATEGORY_NODES = 2  # one node's category would identify that node
_MIN_SEPARATE_ANOMALIES = 50  # with fewer, the trees cannot split on a category of its own
_FALSE_DISCOVERY_RATE = 0.05

ExtractSample = Callable[[NDArray[np.int64], tuple[str, ...]], HistoricalEgoGraphs]
"""Extracts ego-graphs of two nodes for some row indices and feature keys."""


class Candidate(NamedTuple):
    key: str
    table: TableName
    column: str

    @property
    def family(self) -> tuple[str, str]:
        """Equal for the categories of one field, direction and period."""
        return self.table, self.key.partition("=")[0]


def list_candidates(
    outputs: Mapping[TableName, Sequence[FeatureOutput]],
    excluded: Mapping[TableName, Mapping[str, str]],
) -> list[Candidate]:
    return [
        Candidate(output.key, table, output.column)
        for table, table_outputs in outputs.items()
        for output in table_outputs
        if output.column not in excluded[table]
    ]


def select_features(
    candidates: list[Candidate],
    row_count: int,
    labels: NDArray[np.int8] | None,
    extract_sample: ExtractSample,
) -> list[Candidate]:
    """Return at most `MAX_FIELD_FEATURES` of `candidates`, or groups of them.

    The categories of a wide field always compete. Other features compete only if there are too
    many. They are ranked by association with `labels`, or without labels by how often they vary.
    """
    family_sizes = Counter(candidate.family for candidate in candidates)
    is_wide = np.array([family_sizes[item.family] > BLOCK_SIZE for item in candidates], np.bool_)
    if not row_count or (not is_wide.any() and len(candidates) <= _MAX_UNRANKED_FEATURES):
        return candidates[:MAX_FIELD_FEATURES]
    keys = tuple(candidate.key for candidate in candidates)
    max_rows = min(_MAX_SAMPLE_CELLS // len(keys), _MAX_SAMPLE_ROWS)
    rows = _sample_rows(np.zeros(row_count, np.int8) if labels is None else labels, max_rows)
    sample = extract_sample(rows, keys)
    graphs = sample.graphs
    groups: list[Candidate] = []
    if labels is None:
        scores = _count_varying_rows(graphs.centre_inputs)
        min_counts = np.where(is_wide, max(len(graphs) / BLOCK_SIZE, _MIN_CATEGORY_NODES), 1)
        is_useful = scores >= min_counts
    else:
        scores, groups = _rank_features(
            candidates, graphs, labels[rows[sample.request_indices]], is_wide
        )
        is_useful = scores >= _MIN_RELEVANCE
    # Ties are broken by a hash, so that no range of names is favoured.
    order = np.lexsort((np.array([zlib.crc32(key.encode()) for key in keys]), -scores))
    is_useful[order[~is_wide[order]][:_MIN_RANKED_FEATURES]] = True
    is_contested = is_wide | (np.count_nonzero(~is_wide) > _MAX_UNRANKED_FEATURES)
    ranked = np.r_[np.flatnonzero(~is_contested), order[(is_contested & is_useful)[order]]]
    groups = groups[: MAX_FIELD_FEATURES // 4]
    selected = np.sort(ranked[: MAX_FIELD_FEATURES - len(groups)])
    return [*(candidates[index] for index in selected), *groups]


def _sample_rows(labels: NDArray[np.int8], max_count: int) -> NDArray[np.int64]:
    """Return ascending row indices, with up to half of `max_count` reserved for anomalies."""
    rng = np.random.default_rng(0)
    anomalous = rng.permutation(np.flatnonzero(labels == 1))[: max_count // 2]
    normal = rng.permutation(np.flatnonzero(labels == 0))[: max_count - len(anomalous)]
    return np.sort(np.r_[anomalous, normal])


def _count_varying_rows(matrix: NDArray[np.float32]) -> NDArray[np.float64]:
    """Count each column's values above its minimum."""
    minima = np.fmin.reduce(matrix, axis=0, initial=np.inf)
    return np.asarray((matrix > minima).sum(axis=0), np.float64)


def _rank_features(
    candidates: list[Candidate],
    graphs: EgoGraphs,
    labels: NDArray[np.int8],
    is_wide: NDArray[np.bool_],
) -> tuple[NDArray[np.float64], list[Candidate]]:
    """Return each feature's relevance at the centre or at its latest neighbour, and the groups.

    A wide field's risky categories that are too rare to learn separately form groups, and their own
    relevance is 0. A field has one group for those that are mostly anomalous and one for the rest.
    """
    relevance, is_grouped = np.zeros(len(candidates)), np.zeros(len(candidates), np.bool_)
    members_by_group: dict[object, list[Candidate]] = defaultdict(list)
    families = np.unique(["".join(item.family) for item in candidates], return_inverse=True)[1]
    for hop, members in enumerate((graphs.member_ptr[:-1], graphs.member_ptr[1:] - 1)):
        rows = graphs.row_index[members]
        matrix, nodes = graphs.features[rows], graphs.node_index[rows]
        row_indices, columns = np.nonzero((matrix > 0) & is_wide)
        is_anomalous = labels[row_indices] == 1
        counts = np.bincount(columns, minlength=len(candidates))
        anomaly_counts = np.bincount(columns[is_anomalous], minlength=len(candidates))
        is_risky = anomaly_counts * len(labels) > counts * labels.sum(dtype=np.int64)
        is_evidence = is_anomalous == is_risky[columns]
        pairs = np.unique((columns << 32 | nodes[row_indices])[is_evidence])
        node_counts = np.bincount(pairs >> 32, minlength=len(candidates))
        is_eligible = ~is_wide | (node_counts >= _MIN_CATEGORY_NODES)
        scores = np.zeros(len(candidates))
        scores[is_eligible] = compute_relevance(matrix[:, is_eligible], labels)
        relevance = np.maximum(relevance, scores)
        is_rare_risk = is_risky & (anomaly_counts < _MIN_SEPARATE_ANOMALIES) & ~is_grouped
        for family in np.unique(families[is_rare_risk]):
            indices = np.flatnonzero((families == family) & (counts > 0))
            for index in indices[_find_discoveries(scores[indices]) & is_rare_risk[indices]]:
                is_mostly_anomalous = 2 * anomaly_counts[index] > counts[index]
                members_by_group[hop, family, is_mostly_anomalous].append(candidates[index])
                is_grouped[index] = True
    groups = [
        members[0]._replace(key=build_group_key([member.key for member in members]))
        for members in sorted(members_by_group.values(), key=len, reverse=True)
    ]
    return np.where(is_grouped, 0, relevance), groups


def _find_discoveries(g_statistics: NDArray[np.float64]) -> NDArray[np.bool_]:
    """Apply the Benjamini-Hochberg procedure to statistics with one degree of freedom."""
    p_values = np.array([math.erfc(math.sqrt(max(value, 0) / 2)) for value in g_statistics])
    sorted_values = np.sort(p_values)
    limits = _FALSE_DISCOVERY_RATE * np.arange(1, len(p_values) + 1) / len(p_values)
    return np.asarray(p_values <= sorted_values[sorted_values <= limits].max(initial=-1))
