"""The network's step count and batch size. They depend on the data, never on elapsed time."""

from dataclasses import dataclass
from typing import Self

from egowatch.snapshots.ego import EgoGraphs

EPOCH_COUNT = 12
# An epoch of a warm start counts every new example, and old examples at this weight.
OLD_EXAMPLE_WEIGHT = 0.25
# The total cost of training, in ego-graph members. A CPU core processes about 400,000 per second.
MAX_TRAINING_COST = {"cpu": 4e6, "cuda": 64e6}
MIN_STEPS = 150
MAX_STEPS = 1200
# Kernel launches dominate the duration of a GPU step at any batch size, so a GPU runs fewer steps.
MAX_GPU_STEPS = 300
MIN_WARM_START_STEPS = 40
MIN_BATCH_SIZE = 64
REFIT_STEP_FRACTION = 0.3


@dataclass(frozen=True)
class TrainingSchedule:
    step_count: int
    batch_size: int

    @classmethod
    def from_graphs(
        cls, graphs: EgoGraphs, new_example_count: int | None, device_type: str
    ) -> Self:
        """Size the training for `graphs`. `new_example_count` is None except in a warm start."""
        if new_example_count is None:
            epoch_size: float = len(graphs)
            min_steps = MIN_STEPS
        else:
            old_example_count = min(len(graphs), 8 * new_example_count)
            epoch_size = new_example_count + OLD_EXAMPLE_WEIGHT * old_example_count
            min_steps = MIN_WARM_START_STEPS
        max_steps = MAX_STEPS if device_type == "cpu" else min(MAX_STEPS, MAX_GPU_STEPS)
        member_cost = 1 + len(graphs.feature_keys) / 300
        total_graph_cost = len(graphs.row_index) * member_cost + graphs.edge_ptr[-1] / 20
        max_sample_count = MAX_TRAINING_COST[device_type] * len(graphs) / total_graph_cost
        sample_count = min(EPOCH_COUNT * epoch_size, max_sample_count) / (1 + REFIT_STEP_FRACTION)
        # Every step has a fixed overhead, so the step count and the batch size grow together.
        step_count = int(min(sample_count / MIN_BATCH_SIZE, 1.5 * sample_count**0.5, max_steps))
        step_count = max(min_steps, step_count)
        return cls(step_count, max(int(sample_count / step_count), MIN_BATCH_SIZE))

    @property
    def refit_step_count(self) -> int:
        return max(int(REFIT_STEP_FRACTION * self.step_count), MIN_WARM_START_STEPS // 2)
