"""The BAED and ADAEN papers' experiments, as resumable grids over methods, data sets and seeds."""
