"""Settings for slices, segments, label timing, retention and ego-graph size."""

from typing import Annotated

from msgspec import Meta, Struct

from egowatch.config.units import Duration

_DEFAULT_SEGMENT = Duration.parse("30d")
_DEFAULT_SEGMENT_SLICES = 30


class PipelineSettings(Struct, frozen=True, kw_only=True):
    name: Annotated[str, Meta(description="The stream's name, which is hashed into alert ids.")] = (
        "egowatch"
    )
    slice: Annotated[
        Duration, Meta(description="The width of a snapshot. It cannot change within a store.")
    ] = Duration.parse("1d")
    segment: Annotated[
        Duration | None,
        Meta(description="Retrain this often. Default: 30 days or 30 slices, whichever is longer."),
    ] = None
    segments: Annotated[
        Annotated[int, Meta(ge=2, le=10_000)] | None,
        Meta(
            description="Split a replay into this many segments with equal label counts."
            " Default: 5, if there are labels."
        ),
    ] = None
    label_delay: Annotated[
        Duration,
        Meta(description="For a label with no known_at, the delay from ts until it is known."),
    ] = Duration(0)
    assume_normal_after: Annotated[
        Duration | None,
        Meta(description="In training, treat nodes still unlabelled after this time as normal."),
    ] = None
    dedupe_window: Annotated[
        Duration, Meta(description="Drop exact repeats of an event with an event_id for this long.")
    ] = Duration.parse("1d")
    retention: Annotated[
        Duration | None,
        Meta(description="Keep edges in the graph for this long. Default: no limit."),
    ] = None
    disk_retention: Annotated[
        Duration | None, Meta(description="Delete snapshots and scores older than this.")
    ] = None
    ego_nodes: Annotated[
        int, Meta(ge=2, le=64, description="The maximum node count of an ego-graph.")
    ] = 32
    train_examples: Annotated[
        int, Meta(ge=100, description="The maximum number of labelled examples per training job.")
    ] = 50_000

    def __post_init__(self) -> None:
        for name in ("slice", "segment", "retention"):
            if getattr(self, name) == 0:
                raise ValueError(f"--{name} must be longer than 0")
        if self.segment and self.segments:
            raise ValueError(
                f"pass --segment ({self.segment}) or --segments ({self.segments}), not both"
            )
        if self.disk_retention is not None and not 0 < (self.retention or 0) <= self.disk_retention:
            raise ValueError(
                f"--disk-retention {self.disk_retention} requires a --retention that is no longer;"
                f" got {self.retention or 'none'}"
            )

    @property
    def segment_length(self) -> int:
        return self.segment or max(_DEFAULT_SEGMENT, _DEFAULT_SEGMENT_SLICES * self.slice)

    def count_slices(self, duration: int) -> int:
        """Return `duration`, in microseconds, as a number of slices, rounded up."""
        return -(-duration // self.slice)
