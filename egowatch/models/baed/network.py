"""The ego-graph network: graph layers, the deviation readout and an output head (Eq. 4-8)."""

from typing import ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from egowatch.models.backbones import import_backbone
from egowatch.models.baed.batches import STRUCTURAL_FEATURE_COUNT, GraphBatch
from egowatch.models.baed.layers import Linear, Rng
from egowatch.models.baed.scaling import FeatureScaler
from egowatch.models.baed.stored_keys import StoredKeys
from egowatch.models.device import AdaptiveBatchSize, to_device, use_single_thread
from egowatch.snapshots.ego import EgoGraphs

EMBEDDING_WIDTH = 32
GRAPH_LAYER_COUNT = 2
HEAD_WIDTH = 64
# A CPU batch should fit in cache. A GPU batch should be large enough to amortise kernel launches.
MEMBERS_PER_BATCH = {"cpu": 14_000, "cuda": 2_000_000}
INTEGRATION_STEPS = 4


class EgoGraphNetwork(nn.Module):
    """Computes each ego-graph's margin: the log-odds that its centre is anomalous."""

    STORED_KEYS: ClassVar[StoredKeys] = {
        "scaler": "scaler",
        "projection": "project",
        "body": "body",
    }

    def __init__(
        self, feature_keys: tuple[str, ...], scaler: FeatureScaler, backbone: str, rng: Rng
    ) -> None:
        super().__init__()
        self.feature_keys, self.backbone, self.scaler = feature_keys, backbone, scaler
        self.projection = Linear(len(scaler.get_output_keys(feature_keys)), EMBEDDING_WIDTH, rng)
        self.body = NetworkBody(backbone, rng)

    @property
    def device(self) -> torch.device:
        return self.projection.weight.device

    def copy_weights(self, previous: "EgoGraphNetwork") -> bool:
        """Copy the weights of `previous`, matching features by key, and return True.

        Return False and copy nothing if `previous` has another backbone or lacks more than half of
        this network's features.
        """
        previous_keys = previous.scaler.get_output_keys(previous.feature_keys)
        previous_row_by_key = {key: row for row, key in enumerate(previous_keys)}
        keys = self.scaler.get_output_keys(self.feature_keys)
        shared_rows = [row for row, key in enumerate(keys) if key in previous_row_by_key]
        if previous.backbone != self.backbone or 2 * len(shared_rows) < len(keys):
            return False
        self.body.load_state_dict(previous.body.state_dict())
        with torch.no_grad():
            previous_weight = previous.projection.weight.to(self.device)
            previous_rows = [previous_row_by_key[keys[row]] for row in shared_rows]
            self.projection.weight.zero_()[shared_rows] = previous_weight[previous_rows]
            self.projection.bias.copy_(previous.projection.bias)
        return True

    def scale_features(self, features: NDArray[np.float32], *, project: bool = False) -> Tensor:
        """Return the scaled `features` on the device, projected to the embedding if `project`."""

        def scale_batch(rows: slice) -> Tensor:
            scaled: Tensor = self.scaler(to_device(features[rows], self.device))
            return self.projection(scaled) if project else scaled

        values_per_batch = MEMBERS_PER_BATCH[self.device.type] * EMBEDDING_WIDTH
        batch_size = AdaptiveBatchSize(values_per_batch // max(features.shape[1], 1))
        return torch.cat(batch_size.map_batches(len(features), scale_batch))

    @use_single_thread()
    @torch.inference_mode()
    def compute_margins(self, graphs: EgoGraphs) -> NDArray[np.float32]:
        if not len(graphs):
            return np.zeros(0, np.float32)
        # Graphs share feature rows, so each row is projected once, before batching.
        projected = self.scale_features(graphs.features, project=True)

        def score_batch(batch_slice: slice) -> Tensor:
            batch = self._build_batch(graphs, batch_slice)
            margins: Tensor = self.body(projected.index_select(0, batch.feature_row), batch)
            return margins

        batch_margins = self._create_batch_size(graphs).map_batches(len(graphs), score_batch)
        return torch.cat(batch_margins).numpy(force=True)

    @use_single_thread()
    def compute_attributions(
        self, graphs: EgoGraphs, baseline: NDArray[np.float32]
    ) -> tuple[NDArray[np.float32], NDArray[np.float32], NDArray[np.float32]]:
        """Compute integrated gradients of the margin, from `baseline` features at every member.

        Return the attributions to the centre's features [B, F], to the other members' features
        [B, F], and to each member [N].
        """
        if not len(graphs):
            return graphs.features[:0], graphs.features[:0], np.zeros(0, np.float32)
        scaled_baseline = self.scale_features(baseline[None])
        row_deltas = self.scale_features(graphs.features) - scaled_baseline

        def attribute_batch(batch_slice: slice) -> tuple[Tensor, Tensor, Tensor]:
            batch = self._build_batch(graphs, batch_slice)
            deltas = row_deltas.index_select(0, batch.feature_row)
            attributions = deltas * self._compute_mean_gradient(scaled_baseline, deltas, batch)
            # The attribution of a missing-value indicator is added to that of its feature.
            value_terms, indicator_terms = attributions.tensor_split([len(self.feature_keys)], 1)
            attributions = value_terms.index_add(1, self.scaler.nullable_columns, indicator_terms)
            return *batch.pool_members(attributions), attributions.sum(1)

        batch_results = self._create_batch_size(graphs).map_batches(len(graphs), attribute_batch)
        centre_attributions, neighbour_attributions, member_attributions = (
            torch.cat(tensors).numpy(force=True) for tensors in zip(*batch_results, strict=True)
        )
        return centre_attributions, neighbour_attributions, member_attributions

    def _create_batch_size(self, graphs: EgoGraphs) -> AdaptiveBatchSize:
        return AdaptiveBatchSize(
            MEMBERS_PER_BATCH[self.device.type] * len(graphs) // len(graphs.row_index)
        )

    def _build_batch(self, graphs: EgoGraphs, batch_slice: slice) -> GraphBatch:
        graph_indices = np.arange(batch_slice.start, batch_slice.stop)
        return GraphBatch.from_graphs(graphs, graph_indices, self.device)

    def _compute_mean_gradient(self, baseline: Tensor, deltas: Tensor, batch: GraphBatch) -> Tensor:
        """Average the gradient from `baseline` to `baseline + deltas` by the midpoint rule."""
        weight = self.projection.weight.detach()
        start, increment = self.projection(baseline).detach(), deltas @ weight / INTEGRATION_STEPS
        gradient_sum = torch.zeros_like(increment)
        for step in range(INTEGRATION_STEPS):
            with torch.enable_grad():
                x = (start + (step + 0.5) * increment).requires_grad_()
                gradient_sum += torch.autograd.grad(self.body(x, batch).sum(), x)[0]
        return gradient_sum @ weight.T / INTEGRATION_STEPS


class NetworkBody(nn.Module):
    """The layers after the input projection, whose shapes do not depend on the feature count."""

    STORED_KEYS: ClassVar[StoredKeys] = {
        "structural_weight": "role",
        "graph_layers": "layers",
        "hidden_layer": "hidden",
        "output_layer": "out",
    }

    def __init__(self, backbone: str, rng: Rng) -> None:
        super().__init__()
        layer_class = import_backbone(backbone)
        self.structural_weight = Linear(
            STRUCTURAL_FEATURE_COUNT, EMBEDDING_WIDTH, rng, gain=0.5
        ).weight
        self._build_messages = layer_class.messages
        self.graph_layers = nn.ModuleList(
            layer_class(EMBEDDING_WIDTH, rng) for _ in range(GRAPH_LAYER_COUNT)
        )
        self.hidden_layer = Linear(2 * (GRAPH_LAYER_COUNT + 1) * EMBEDDING_WIDTH, HEAD_WIDTH, rng)
        self.output_layer = Linear(HEAD_WIDTH, 1, rng, gain=0.1)

    def forward(self, projected: Tensor, batch: GraphBatch) -> Tensor:
        return self.apply_head(self.compute_readout(self.embed_members(projected, batch), batch))

    def embed_members(self, projected: Tensor, batch: GraphBatch) -> list[Tensor]:
        """Return the members' embeddings before the first graph layer and after every layer."""
        messages = self._build_messages(batch)
        embeddings = [
            torch.addmm(projected, batch.structural_features, self.structural_weight).relu_()
        ]
        for layer in self.graph_layers:
            embeddings.append(layer(embeddings[-1], messages).relu_())
        return embeddings

    @staticmethod
    def compute_readout(embeddings: list[Tensor], batch: GraphBatch) -> Tensor:
        """Concatenate the centre's embeddings and their deviation from the graph's mean (Eq. 6)."""
        centres, neighbour_sums = zip(*map(batch.pool_members, embeddings), strict=True)
        centre = torch.cat(centres, 1)
        mean = (centre + torch.cat(neighbour_sums, 1)) / batch.member_counts[:, None]
        return torch.cat([centre, centre - mean], 1)

    def apply_head(self, readout: Tensor) -> Tensor:
        # A matrix-vector product rounds the last rows of a batch differently from the others, so
        # identical graphs would get different margins.
        margins: Tensor = (self.hidden_layer(readout).relu_() * self.output_layer.weight.T).sum(1)
        return margins + self.output_layer.bias
