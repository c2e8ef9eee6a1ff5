"""Settings that limit the number of alerts."""

from typing import Annotated

from msgspec import Meta, Struct

from egowatch.config.units import Budget, Duration


class AlertSettings(Struct, frozen=True, kw_only=True):
    alert_budget: Annotated[
        Budget, Meta(description="Alerts per period of event time, over all detectors.")
    ] = Budget.parse("200/1d")
    alert_share: Annotated[
        float, Meta(gt=0, le=1, description="The maximum fraction of scored rows that alert.")
    ] = 0.05
    cool_down: Annotated[
        Duration | None,
        Meta(
            description="Within this time, an entity alerts again only if its score is clearly"
            " higher. Default: 7 days or 3 slices, whichever is longer."
        ),
    ] = None
    explore: Annotated[
        float, Meta(ge=0, le=1, description="The fraction of the budget for random samples.")
    ] = 0.0
