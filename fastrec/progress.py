"""Progress bars and status lines. They go to stderr, and only the first of several ranks shows them."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn


def is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


# Markup is off because messages quote users' paths and ids.
console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


def counted(number: int, singular: str, plural: str | None = None) -> str:
    """A number with its noun, as in "1 event" and "2,000 events"."""
    return f"{number:,} {singular if number == 1 else plural or singular + 's'}"


def say(message: str) -> None:
    if is_first_rank():
        console.print(message)


@contextmanager
def progress_bar(description: str, total: int | None, completed: int = 0) -> Iterator[Callable[..., None]]:
    """Yield `update(advance=..., note=...)`. The bar shows only on a terminal, and leaves nothing behind."""
    if total in (0, 1) or not (is_first_rank() and console.is_terminal):
        yield lambda **changes: None
        return
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        TextColumn("{task.fields[note]}", markup=False),
    )
    with Progress(*columns, console=console, transient=True, refresh_per_second=2) as bar:
        task = bar.add_task(description, total=total, completed=completed, note="")
        yield lambda **changes: bar.update(task, **changes)
