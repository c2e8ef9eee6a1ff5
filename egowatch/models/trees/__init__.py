"""Gradient-boosted trees over a centre node's features and the aggregates of its ego-graph."""

from egowatch.models.trees.model import Trees

__all__ = ["Trees"]
