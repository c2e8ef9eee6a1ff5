"""Maps the tensors of a torch module to explicit keys in a model file.

`state_dict` is not used for files, because it derives its keys from attribute names.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from egowatch.errors import EgowatchError


def prefix_keys(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return `tensors` with each key as `prefix.key`."""
    return {f"{prefix}.{key}": tensor for key, tensor in tensors.items()}


@torch.no_grad()
def copy_tensors(sources: Mapping[str, Tensor], targets: Mapping[str, Tensor]) -> None:
    """Copy each tensor of `sources` into the tensor of `targets` that has its key and shape."""
    if mismatched_keys := sorted(sources.keys() ^ targets.keys()):
        raise EgowatchError(
            f"the model file is corrupt: missing or unexpected tensors {mismatched_keys[:5]}"
        )
    for key, target in targets.items():
        if sources[key].shape != target.shape:
            raise EgowatchError(
                f"the model file is corrupt: tensor {key!r} must have shape "
                f"{tuple(target.shape)}; got {tuple(sources[key].shape)}"
            )
        target.copy_(sources[key])
