"""Accuracy metrics, and the evaluation of stored scores against labels."""
