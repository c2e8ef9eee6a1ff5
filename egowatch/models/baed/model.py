"""A trained BAED model: the scoring network, and the generator that the next training reuses."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from egowatch.config.detector import BackboneName
from egowatch.models.baed.generator import EgoGraphGenerator
from egowatch.models.baed.network import EgoGraphNetwork
from egowatch.models.baed.scaling import FeatureScaler
from egowatch.models.baed.stored_keys import export_tensors, load_tensors
from egowatch.models.device import resolve_device

_NETWORK_PREFIX = "network."
_GENERATOR_PREFIX = "generator."


@dataclass(frozen=True)
class BaedModel:
    network: EgoGraphNetwork
    generator: EgoGraphGenerator | None

    def to_tensors(self) -> dict[str, Tensor]:
        """Return all parameters and buffers by stored key."""
        tensors = export_tensors(self.network, _NETWORK_PREFIX)
        if self.generator:
            tensors |= export_tensors(self.generator, _GENERATOR_PREFIX)
        return tensors

    @classmethod
    def from_arrays(
        cls,
        arrays: Mapping[str, NDArray[Any]],
        feature_keys: tuple[str, ...],
        backbone: BackboneName,
        device: str,
    ) -> Self:
        """Load the result of `to_tensors`. The generator stays on the CPU until it is trained."""
        rng = np.random.default_rng(0)
        # The network's input width depends on the scaler, so the scaler is loaded first.
        scaler = FeatureScaler(arrays["network.scaler.columns"], arrays["network.scaler.gappy"])
        network = EgoGraphNetwork(feature_keys, scaler, backbone, rng)
        load_tensors(network, arrays, _NETWORK_PREFIX)
        generator = None
        if any(key.startswith(_GENERATOR_PREFIX) for key in arrays):
            generator = EgoGraphGenerator(rng)
            load_tensors(generator, arrays, _GENERATOR_PREFIX)
        return cls(network.to(resolve_device(device)), generator)
