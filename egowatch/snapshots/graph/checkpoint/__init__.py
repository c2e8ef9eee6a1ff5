"""Checkpoints: the state of a temporal graph as bytes."""
