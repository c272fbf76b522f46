"""A progress bar over bytes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import progress

from snakelm.console import progress_console


@contextmanager
def byte_progress(label: str, total: int | None, done: int = 0) -> Iterator[Callable[[int], None]]:
    """Yield a function that takes the bytes just handled. Only a terminal shows the bar."""
    with progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
        console=progress_console(),
        transient=True,
        disable=not progress_console().is_terminal,
    ) as bar:
        task = bar.add_task(label, total=total, completed=done)
        yield lambda count: bar.advance(task, count)
