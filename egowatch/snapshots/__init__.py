"""Event tables, the store and its catalogue, the temporal graph and ego-graph extraction."""
