"""Sources, slicing, the workers, alerting and Kafka."""
