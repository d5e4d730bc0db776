"""Runs the command line inside the test's process."""

import io
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple

import pytest

from fastrec.cli import main


class Result(NamedTuple):
    code: int
    out: str
    err: str


def fastrec(*arguments):
    """An exception that would reach the user as a traceback propagates, and fails the test."""
    out, err = io.StringIO(), io.StringIO()
    with redirect_stdout(out), redirect_stderr(err), pytest.raises(SystemExit) as exit_info:
        main([str(argument) for argument in arguments])
    return Result(exit_info.value.code or 0, out.getvalue(), err.getvalue())
