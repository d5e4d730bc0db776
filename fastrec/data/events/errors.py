"""The one exception that a user's log can raise."""


class LogError(ValueError):
    """A log, a samples file or a prepared store cannot be used. The message names the cause."""
