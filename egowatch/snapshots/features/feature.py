"""The declaration of one feature."""

import math
from dataclasses import dataclass
from typing import NamedTuple


class Category(NamedTuple):
    """One value of a text field."""

    field: str
    value: str


@dataclass(frozen=True)
class Feature:
    """Models store `key`, so it never changes. The other attributes may be reworded freely."""

    key: str
    display_name: str
    description: str
    unit: str = ""
    default_value: float = math.nan
    """The value of a subject that has no data for this feature. NaN means missing."""
    category: Category | None = None
    """Set if the feature is a one-hot indicator: 1 where the subject's field has this value."""
