"""Groups and filters result records, and computes means and standard deviations over seeds."""

import statistics
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from egowatch.experiments.grid import Record


@dataclass(frozen=True)
class Estimate:
    mean: float
    standard_deviation: float | None  # of the sample of seeds; None if there is only one
    seed_count: int

    @staticmethod
    def from_values(values: Iterable[float | None]) -> "Estimate | None":
        """Summarise one value per seed, skipping None. Return None if no value remains."""
        sample = [value for value in values if value is not None]
        if not sample:
            return None
        standard_deviation = statistics.stdev(sample) if len(sample) > 1 else None
        return Estimate(statistics.fmean(sample), standard_deviation, len(sample))

    def __str__(self) -> str:
        if self.standard_deviation is None:
            return f"{self.mean:.3f}"
        return f"{self.mean:.3f} ± {self.standard_deviation:.3f}"


def estimate_metric(records: Iterable[Record], metric: str) -> Estimate | None:
    """Average `metric` within each seed, then summarise those means over the seeds.

    A seed with fewer values than another is excluded, because its mean is not comparable.
    """
    values_by_seed = [
        [record[metric] for record in seed_records if record[metric] is not None]
        for seed_records in group_records(records, "seed").values()
    ]
    max_count = max(map(len, values_by_seed), default=0)
    return Estimate.from_values(
        statistics.fmean(values) for values in values_by_seed if 0 < len(values) == max_count
    )


def group_records(records: Iterable[Record], key: str) -> dict[Any, list[Record]]:
    """Group `records` by their value of `key`, in order of first appearance."""
    groups: dict[str, list[Record]] = {}
    for record in records:
        groups.setdefault(record[key], []).append(record)
    return groups


def filter_records(records: Iterable[Record], **criteria: object) -> list[Record]:
    """Return the records that contain every key and value of `criteria`."""
    return [record for record in records if criteria.items() <= record.items()]
