"""Jinja template rendering, with autoescaping."""

from functools import cache
from pathlib import Path
from typing import Any

import jinja2

from egowatch.console import formatting
from egowatch.console.charts import build_chart

STATIC_DIRECTORY = Path(__file__).with_name("static")
TEMPLATE_DIRECTORY = Path(__file__).with_name("templates")


def render_template(template_name: str, /, **variables: Any) -> str:
    return _get_environment().get_template(template_name).render(variables)


@cache
def _get_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        # The report includes base.css from the static directory.
        loader=jinja2.FileSystemLoader([TEMPLATE_DIRECTORY, STATIC_DIRECTORY]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.filters |= {
        "format_duration": formatting.format_duration,
        "format_field_value": formatting.format_field_value,
        "format_metric": formatting.format_metric,
        "format_number": formatting.format_number,
        "format_percent": formatting.format_percent,
        "format_time": formatting.format_time,
    }
    environment.globals |= {"build_chart": build_chart, "MISSING_VALUE": formatting.MISSING_VALUE}
    return environment
