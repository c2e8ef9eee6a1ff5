"""The detectors and their training."""
