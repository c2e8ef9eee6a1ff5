"""Fits the compared methods: the two ADAEN variants, and PyOD's detectors."""

from collections.abc import Callable
from importlib import import_module

import msgspec
import numpy as np

from egowatch.experiments.grid import Cell
from egowatch.experiments.tabular.datasets import FloatArray
from egowatch.models.adaen.recipe import Recipe

PYOD_CLASS_NAMES = {"iforest": "IForest", "knn": "KNN", "ecod": "ECOD", "lof": "LOF"}
METHOD_NAMES = {"adaen": "ADAEN", "paper": "ADAEN, paper variant", **PYOD_CLASS_NAMES}

# Maps rows to their scores minus the threshold, which is set for a contamination of 0.1.
MarginFunction = Callable[[FloatArray], FloatArray]


def fit_method(cell: Cell, X_train: FloatArray) -> MarginFunction:
    """Fit the PyOD detector that the "peer" setting names, or else ADAEN."""
    if pyod_method := cell.settings.get("peer"):
        return _fit_pyod_method(pyod_method, X_train, cell.seed)
    from egowatch.models.adaen import ADAEN

    config = msgspec.convert(cell.settings["recipe"], Recipe)
    model = ADAEN(config, seed=cell.seed, device=cell.settings["device"]).fit(X_train)
    return lambda X: model.decision_function(X).astype(np.float64) - model.threshold_


def _fit_pyod_method(method: str, X_train: FloatArray, seed: int) -> MarginFunction:
    """Fit a PyOD detector with its default parameters, on imputed and standardised columns.

    All of these detectors require finite values, and most require columns on a common scale.
    """
    from sklearn.impute import SimpleImputer
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import FunctionTransformer, StandardScaler

    infinity_to_nan = FunctionTransformer(lambda X: np.where(np.isinf(X), np.nan, X))
    scaler = make_pipeline(infinity_to_nan, SimpleImputer(strategy="median"), StandardScaler())
    parameters = {"random_state": seed} if method == "iforest" else {}
    model = getattr(import_module(f"pyod.models.{method}"), PYOD_CLASS_NAMES[method])(**parameters)
    model.fit(scaler.fit_transform(X_train))
    return lambda X: model.decision_function(scaler.transform(X)) - model.threshold_
