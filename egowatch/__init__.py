"""Streaming anomaly and fraud detection for graphs that change."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from egowatch.api import replay
    from egowatch.errors import EgowatchError
    from egowatch.models.adaen import ADAEN
    from egowatch.models.static import GraphDetector
    from egowatch.snapshots.view import Snapshots
    from egowatch.stream.endpoint.scorer import Scorer

__all__ = ["ADAEN", "EgowatchError", "GraphDetector", "Scorer", "Snapshots", "replay"]

# Imported lazily, since importing torch takes seconds.
_MODULE_BY_NAME = {
    "ADAEN": "models.adaen",
    "EgowatchError": "errors",
    "GraphDetector": "models.static",
    "Scorer": "stream.endpoint.scorer",
    "Snapshots": "snapshots.view",
    "replay": "api",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'egowatch' has no attribute {name!r}")
    return getattr(import_module(f"egowatch.{_MODULE_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    return __all__
