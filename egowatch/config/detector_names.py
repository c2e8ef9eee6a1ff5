"""The names of the installed detectors."""

import pkgutil
from pathlib import Path
from typing import TYPE_CHECKING, Literal

GRAPH_DETECTOR = "graph"
"""Its scores are `scores.parquet`, the scores topic and the subject of the report."""

TABULAR_DETECTOR = "tabular"

UNSUPERVISED_METHOD = "adaen"
"""The `method` of the built-in detectors' models that were trained without labels."""

# A detector is named after its module. The modules are listed, not imported, so that `--help` loads
# no numerical library.
_DIRECTORY = Path(__file__).parents[1] / "models" / "detectors"
DETECTOR_NAMES = tuple(sorted(module.name for module in pkgutil.iter_modules([str(_DIRECTORY)])))

if TYPE_CHECKING:
    DetectorName = str
else:
    DetectorName = Literal[DETECTOR_NAMES]
