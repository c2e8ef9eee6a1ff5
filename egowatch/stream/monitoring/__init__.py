"""Drift, health events and status."""
