"""The workers that score nodes and events with any detector."""
