"""Sends generated payments as JSON messages, with confluent-kafka, whose CPU overhead is low."""

import numpy as np
from confluent_kafka import Producer

ACCOUNT_COUNT = 1_000_000
_EDGE_TEMPLATE = b'{"src":"acct-%d","dst":"acct-%d","ts":%.3f,"amount":%.2f}'


def create_producer(bootstrap: str) -> Producer:
    options = {"linger.ms": 5, "enable.idempotence": True, "log_level": 3}
    return Producer({"bootstrap.servers": bootstrap, **options})


def send_payments(
    producer: Producer, topic: str, timestamps: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Send a payment for each of `timestamps`, in Unix seconds. Return the payers' numbers."""
    src, dst = rng.integers(ACCOUNT_COUNT, size=(2, len(timestamps)))
    amounts = rng.lognormal(3, 1, len(timestamps))
    for row in zip(src.tolist(), dst.tolist(), timestamps.tolist(), amounts.tolist(), strict=True):
        producer.produce(topic, _EDGE_TEMPLATE % row, b"acct-%d" % row[0])
    producer.poll(0)
    return src
