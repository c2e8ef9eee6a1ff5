"""Kafka clients: aiokafka for consumers, and kafka-python for producers and administration."""
