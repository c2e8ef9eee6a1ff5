"""BAED: an ego-graph network trained on anomalies that a diffusion model generates."""
