"""ADAEN: unsupervised anomaly scores for the rows of a table."""

from egowatch.models.adaen.detector import ADAEN

__all__ = ["ADAEN"]
