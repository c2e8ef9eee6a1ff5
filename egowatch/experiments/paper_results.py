"""The results published in the BAED paper. The ADAEN paper's are in the `tabular` package."""

import re
from collections.abc import Iterable
from pathlib import Path

MetricValues = tuple[float, ...]

# Table 1, by data set and backbone: AUROC, AUPRC and F1 without BAED, then with it.
_INDUCTIVE_RESULTS: dict[str, dict[str, MetricValues]] = {
    "Elliptic": {
        "gcn": (0.517, 0.065, 0.491, 0.671, 0.154, 0.566),
        "bwgnn": (0.637, 0.064, 0.505, 0.669, 0.102, 0.563),
        "sage": (0.505, 0.054, 0.507, 0.593, 0.134, 0.583),
        "bernnet": (0.495, 0.053, 0.402, 0.702, 0.141, 0.570),
    },
    "Reddit": {
        "gcn": (0.508, 0.040, 0.492, 0.732, 0.077, 0.543),
        "bwgnn": (0.520, 0.036, 0.517, 0.654, 0.057, 0.613),
        "sage": (0.546, 0.037, 0.508, 0.667, 0.082, 0.562),
        "bernnet": (0.469, 0.068, 0.482, 0.715, 0.075, 0.652),
    },
    "Photo": {
        "gcn": (0.499, 0.087, 0.512, 0.703, 0.306, 0.581),
        "bwgnn": (0.613, 0.165, 0.558, 0.980, 0.911, 0.853),
        "sage": (0.501, 0.085, 0.503, 0.971, 0.866, 0.763),
        "bernnet": (0.587, 0.119, 0.509, 0.982, 0.886, 0.713),
    },
    "T-Finance": {
        "gcn": (0.357, 0.156, 0.488, 0.908, 0.856, 0.713),
        "bwgnn": (0.208, 0.133, 0.301, 0.909, 0.848, 0.702),
        "sage": (0.554, 0.238, 0.532, 0.750, 0.425, 0.612),
        "bernnet": (0.224, 0.135, 0.292, 0.901, 0.814, 0.722),
    },
    "DGraph": {
        "gcn": (0.529, 0.013, 0.497, 0.566, 0.014, 0.521),
        "bwgnn": (0.580, 0.015, 0.519, 0.599, 0.016, 0.522),
        "sage": (0.464, 0.012, 0.497, 0.668, 0.020, 0.527),
        "bernnet": (0.437, 0.003, 0.431, 0.666, 0.016, 0.539),
    },
}

# Table 2, by data set, method and metric: the values for segments T=1..4.
DYNAMIC_RESULTS: dict[str, dict[str, dict[str, MetricValues]]] = {
    "Elliptic": {
        "GCN": {
            "auroc": (0.4927, 0.5123, 0.5087, 0.5139),
            "auprc": (0.0317, 0.0525, 0.0478, 0.0496),
        },
        "GCN + BAED": {
            "auroc": (0.5818, 0.6036, 0.5924, 0.6083),
            "auprc": (0.1271, 0.1442, 0.1303, 0.1469),
        },
    },
    "DGraph": {
        "GCN": {
            "auroc": (0.4327, 0.4882, 0.5091, 0.5199),
            "auprc": (0.0092, 0.0104, 0.0115, 0.0118),
        },
        "GCN + BAED": {
            "auroc": (0.4817, 0.5249, 0.5417, 0.5623),
            "auprc": (0.0102, 0.0115, 0.0128, 0.0136),
        },
    },
}

# Table 3, by data set and backbone: AUROC and AUPRC with random guidance, then with average
# guidance. Its curriculum rows equal those of Table 1.
_GUIDANCE_RESULTS: dict[str, dict[str, MetricValues]] = {
    "Reddit": {
        "gcn": (0.6075, 0.0405, 0.6225, 0.0696),
        "bwgnn": (0.5316, 0.0425, 0.5642, 0.0401),
        "sage": (0.5954, 0.0406, 0.5979, 0.0405),
        "bernnet": (0.5565, 0.0490, 0.5930, 0.0384),
    },
    "Elliptic": {
        "gcn": (0.5745, 0.1329, 0.6016, 0.1437),
        "bwgnn": (0.5713, 0.0852, 0.5878, 0.0761),
        "sage": (0.5729, 0.0957, 0.5898, 0.1312),
        "bernnet": (0.5150, 0.0828, 0.5875, 0.1150),
    },
}


def match_paper_dataset(paths: Iterable[Path]) -> str:
    """Return the paper's data set whose name occurs in a file name of `paths`, or ""."""
    file_names = [re.sub(r"[\W_]", "", path.name.lower()) for path in paths]
    matches = (
        paper_dataset
        for paper_dataset in _INDUCTIVE_RESULTS
        if any(paper_dataset.lower().replace("-", "") in file_name for file_name in file_names)
    )
    return next(matches, "")


def get_static_metrics(paper_dataset: str, backbone: str, augment: str) -> dict[str, float]:
    """Return those of `auroc`, `auprc` and `macro_f1` that the paper reports for this network."""
    inductive_values = _INDUCTIVE_RESULTS.get(paper_dataset, {}).get(backbone, ())
    guidance_values = _GUIDANCE_RESULTS.get(paper_dataset, {}).get(backbone, ())
    values_by_augment = {
        "none": inductive_values[:3],
        "curriculum": inductive_values[3:],
        "random": guidance_values[:2],
        "average": guidance_values[2:],
    }
    values = values_by_augment.get(augment, ())
    return dict(zip(("auroc", "auprc", "macro_f1"), values, strict=False))


def format_caveat(paper_dataset: str) -> str:
    """Return the note for a table with the paper's results, or "" if `paper_dataset` is ""."""
    return paper_dataset and (
        f"The paper's results are for its {paper_dataset}, "
        "and are comparable only if this is the same data."
    )
