"""Behaviour features: what an event's entities, pairs and categories did before it.

`layout` says what is tracked, and `selection` chooses it. `statistics` and `declarations` declare
the features; like `layout`, they do not import numba. `kernel` computes the features, from the
arrays of `encoding` and the records of `records`. `state` joins these parts.
"""
