"""Decoding and validation of the records in files and Kafka messages."""
