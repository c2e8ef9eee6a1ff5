"""The keys of a module's tensors in a model file, which are independent of attribute names.

A module class declares `STORED_KEYS`, which maps each attribute that contains tensors to its
stored key. A tensor's full key joins the stored keys on its path with dots. The stored keys are
part of the file format: to rename an attribute, change its name in the table and keep its key.
"""

from collections.abc import Mapping
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

StoredKeys = Mapping[str, str]


def export_tensors(module: nn.Module, prefix: str) -> dict[str, Tensor]:
    """Return the parameters and buffers of `module` by full stored key, starting with `prefix`."""
    state = module.state_dict()
    return {key: state[path] for path, key in _map_paths_to_keys(module, prefix).items()}


def load_tensors(module: nn.Module, arrays: Mapping[str, NDArray[Any]], prefix: str) -> None:
    """Load the result of `export_tensors` into `module`. A missing key raises `KeyError`."""
    keys = _map_paths_to_keys(module, prefix)
    module.load_state_dict({path: torch.tensor(arrays[key]) for path, key in keys.items()})


def _map_paths_to_keys(module: nn.Module, prefix: str) -> dict[str, str]:
    """Map each attribute path in `module.state_dict()` to its full stored key."""
    children = dict(module.named_children())
    keys: dict[str, str] = {}
    for attribute, key in _get_stored_keys(module).items():
        if attribute in children:
            child_keys = _map_paths_to_keys(children[attribute], f"{prefix}{key}.")
            keys |= {f"{attribute}.{path}": full_key for path, full_key in child_keys.items()}
        else:
            keys[attribute] = prefix + key
    return keys


def _get_stored_keys(module: nn.Module) -> StoredKeys:
    """Return the key table of `module`, after checking it against the module's attributes."""
    module_class = type(module)
    attributes = sorted({path.partition(".")[0] for path in module.state_dict()})
    # A module with no table, such as `nn.ModuleList`, is stored under its attribute names.
    stored_keys: StoredKeys = getattr(
        module_class, "STORED_KEYS", {name: name for name in attributes}
    )
    if sorted(stored_keys) != attributes or len(set(stored_keys.values())) != len(attributes):
        raise TypeError(
            f"{module_class.__module__}.{module_class.__qualname__}.STORED_KEYS must map exactly "
            f"the attributes {attributes} to distinct keys; got {stored_keys}"
        )
    return stored_keys
