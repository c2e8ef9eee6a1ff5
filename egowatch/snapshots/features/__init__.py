"""The declared node features, and the kernels that maintain them.

`built_in` and `declarations` declare the features. `structure`, `paths`, `labels`, `attributes` and
`aggregates` each compute one group of them, and `node_features` combines the groups.
"""
