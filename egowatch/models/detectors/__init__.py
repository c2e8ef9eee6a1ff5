"""The detectors. Each module or package here is one detector, and has the detector's name.

It defines `TRAINER`, an `egowatch.models.protocol.Trainer`. Commands that load no model import it
too, so it must import torch and XGBoost only inside its methods.
"""

from collections.abc import Mapping
from functools import cache
from importlib import import_module

from egowatch.config.detector_names import DETECTOR_NAMES, GRAPH_DETECTOR
from egowatch.models.protocol import Trainer

# A detector's name is also that of a role, a stage and a value of the console's queue filter.
_RESERVED_NAMES = frozenset(
    {"alert", "alerts", "checkpoint", "close", "console", "discover", "explore", "finish"}
    | {"heartbeat", "ingest", "leases", "pace", "reading", "sealing", "sweep", "tidy", "train"}
    | {"endpoint", "score"}
    | {"training"}
)


@cache
def get_trainers() -> Mapping[str, Trainer]:
    """Return the trainers by detector name: `graph` first, then in order of name.

    --explore draws from the first detector that has scores, and `graph` scores every active node.
    """
    if reserved := _RESERVED_NAMES.intersection(DETECTOR_NAMES):
        raise ValueError(f"a detector cannot be named {min(reserved)!r}: rename its module")
    names = sorted(DETECTOR_NAMES, key=lambda name: name != GRAPH_DETECTOR)
    return {name: import_module(f"{__name__}.{name}").TRAINER for name in names}
