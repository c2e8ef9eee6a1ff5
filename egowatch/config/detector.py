"""Settings for the graph detector's algorithm, its training and its device."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from msgspec import Meta, Struct

AlgorithmName = Literal["blend", "baed", "trees"]
AugmentName = Literal["none", "weights", "duplicate", "unguided", "random", "average", "curriculum"]

if TYPE_CHECKING:
    BackboneName = str
else:
    # A backbone's name is its module's. The files are listed, since importing them loads torch.
    _backbone_paths = (Path(__file__).parents[1] / "models" / "backbones").glob("[a-z]*.py")
    BackboneName = Literal[tuple(sorted(path.stem for path in _backbone_paths))]


class DetectorSettings(Struct, frozen=True, kw_only=True):
    detector: Annotated[
        AlgorithmName, Meta(description="The ego-graph network, boosted trees, or their blend.")
    ] = "blend"
    backbone: Annotated[BackboneName, Meta(description="The network's graph layers.")] = "sage"
    augment: Annotated[
        AugmentName, Meta(description="The class balancing method for the network.")
    ] = "curriculum"
    feature_noise: Annotated[
        float,
        Meta(ge=0, le=10, description="Extra noise on generated anomalies' features."),
    ] = 0.5
    pretrain: Annotated[
        bool, Meta(description="Pretrain a new network on link reconstruction (GAE).")
    ] = False
    seed: Annotated[int, Meta(ge=0, description="The seed of all random number generators.")] = 0
    device: Annotated[
        str, Meta(description="cpu, cuda or cuda:N; auto uses a GPU if one is available.")
    ] = "auto"
