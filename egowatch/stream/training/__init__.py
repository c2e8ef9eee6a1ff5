"""The training schedule, sampling, the training worker, promotion and the model registry."""
