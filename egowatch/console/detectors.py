"""The detectors that a store's pages show, and the CSS class that colours each."""

from egowatch.config.detector_names import GRAPH_DETECTOR, TABULAR_DETECTOR
from egowatch.snapshots.store import Store
from egowatch.snapshots.store.repositories.statistics import list_model_detectors

# Shown even before they have a model.
_DEFAULT_DETECTORS = (GRAPH_DETECTOR, TABULAR_DETECTOR)
# The number of `detector-N` classes in static/base.css.
_PALETTE_SIZE = 5


def read_detector_styles(store: Store) -> dict[str, str]:
    """Return a CSS class by detector name, in display order.

    The default detectors come first, then the others in the order of their first model, so a new
    detector does not change the colour of an existing one.
    """
    names = dict.fromkeys([*_DEFAULT_DETECTORS, *list_model_detectors(store)])
    return {name: f"detector-{index % _PALETTE_SIZE}" for index, name in enumerate(names)}
