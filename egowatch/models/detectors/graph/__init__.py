"""The `graph` detector: scores a node from its ego-graph, with ADAEN until there are labels."""

from egowatch.config.detector_names import UNSUPERVISED_METHOD
from egowatch.errors import EgowatchError
from egowatch.models.examples import TrainingExamples
from egowatch.models.protocol import Detector, Holdout, Subject, TrainingResult, TrainingSet
from egowatch.snapshots.ego import EgoGraphs


class GraphTrainer:
    subject: Subject = "node"

    def train_model(
        self, training_set: TrainingSet, previous: Detector[EgoGraphs] | None
    ) -> TrainingResult | None:
        if (examples := training_set.load_labelled_nodes()) is not None:
            try:
                return _train_supervised(examples, training_set, previous)
            except EgowatchError as error:
                training_set.record_failure(error)
        # An unsupervised model never replaces a supervised one.
        if previous and previous.is_calibrated:
            return None
        return _train_unsupervised(training_set, previous)

    def load_model(self, data: bytes, method: str, device: str) -> Detector[EgoGraphs]:
        if method == UNSUPERVISED_METHOD:
            from egowatch.models.detectors.graph.unsupervised import UnsupervisedNodeModel

            return UnsupervisedNodeModel.from_bytes(data, device)
        from egowatch.models.detectors.graph.supervised import SupervisedNodeModel

        return SupervisedNodeModel.from_bytes(data, device)


def _train_supervised(
    examples: TrainingExamples, training_set: TrainingSet, previous: Detector[EgoGraphs] | None
) -> TrainingResult:
    from egowatch.models.detectors.graph.fitting import fit_supervised_model
    from egowatch.models.detectors.graph.groups import find_learned_groups
    from egowatch.models.detectors.graph.supervised import SupervisedNodeModel

    settings = training_set.settings
    warm_start = previous if isinstance(previous, SupervisedNodeModel) else None
    groups = find_learned_groups(examples, training_set.load_active_nodes())
    result = fit_supervised_model(
        examples, settings, warm_start, training_set.report_progress, scored_groups=groups
    )
    counts = {"examples": len(examples), "anomalies": int(examples.labels.sum()), "scores": groups}
    holdout = Holdout(result.holdout_indices, result.holdout_scores)
    return TrainingResult(result.model, settings.detector, result.summary | counts, holdout)


def _train_unsupervised(
    training_set: TrainingSet, previous: Detector[EgoGraphs] | None
) -> TrainingResult | None:
    from egowatch.models.detectors.graph.unsupervised import UnsupervisedNodeModel

    if (graphs := training_set.load_active_nodes()) is None:
        return None
    warm_start = previous if isinstance(previous, UnsupervisedNodeModel) else None
    model = UnsupervisedNodeModel.fit(graphs, training_set.settings, warm_start)
    return TrainingResult(model, UNSUPERVISED_METHOD, {"examples": len(graphs)})


TRAINER = GraphTrainer()
