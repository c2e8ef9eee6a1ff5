"""Compaction, retention and erasure."""
