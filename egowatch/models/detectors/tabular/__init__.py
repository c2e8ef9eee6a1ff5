"""The `tabular` detector: scores an event from its fields and its entities' behaviour.

It uses ADAEN until there are labels, and then trees that also read ADAEN's and the graph's scores.
"""

from typing import TYPE_CHECKING

from egowatch.models.protocol import Detector, EventBatch, Subject, TrainingResult, TrainingSet

if TYPE_CHECKING:
    from egowatch.models.detectors.tabular.model import EventModel


class TabularTrainer:
    subject: Subject = "event"

    def train_model(
        self, training_set: TrainingSet, previous: "EventModel | None"
    ) -> TrainingResult | None:
        from egowatch.models.detectors.tabular.training import train_event_model
        from egowatch.snapshots.features.behaviour.selection import select_layout

        previous_layout = previous.behaviour_layout if previous else None
        layout = select_layout(training_set.load_recent_events(), previous_layout)
        examples = training_set.load_event_examples(layout)
        return train_event_model(layout, examples, training_set.settings, previous)

    def load_model(self, data: bytes, method: str, device: str) -> Detector[EventBatch]:
        from egowatch.models.detectors.tabular.model import EventModel

        return EventModel.from_bytes(data, device)


TRAINER = TabularTrainer()
