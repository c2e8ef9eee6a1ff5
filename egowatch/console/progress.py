"""Progress bars for long-running tasks, in a terminal or a notebook."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress, TaskID, TimeElapsedColumn


@contextmanager
def show_progress_bars(enabled: bool) -> Iterator[Callable[[str, float, float | None], None]]:
    """Yield a callback `(task_name, completed, total)`, where `total` is None if unknown."""
    console = Console(stderr=True)
    is_visible = enabled and (console.is_terminal or console.is_jupyter)
    columns = (*Progress.get_default_columns()[:-1], TimeElapsedColumn())
    task_ids: dict[str, TaskID] = {}
    with Progress(*columns, console=console, transient=True, disable=not is_visible) as progress:

        def update_progress(task_name: str, completed: float, total: float | None) -> None:
            if task_name not in task_ids:
                task_ids[task_name] = progress.add_task(task_name, total=total)
            progress.update(task_ids[task_name], completed=completed, total=total)

        yield update_progress
