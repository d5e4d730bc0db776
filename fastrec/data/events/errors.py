"""The one exception that a user's log can raise, and the limit on its size."""

from fastrec_kernels.behavior import NEVER

MAX_ROWS = NEVER - 1  # positions are int32


class LogError(ValueError):
    """A log, a samples file or a prepared log cannot be used. The message names the cause."""


def check_size(rows: int) -> None:
    """Refuse a log whose positions would not fit the index."""
    if rows > MAX_ROWS:
        raise LogError(f"the log has at least {rows:,} rows, and the limit is {MAX_ROWS:,}: split it by user")
