"""Runs the command line inside the test's process."""

import io
from contextlib import nullcontext, redirect_stderr, redirect_stdout
from typing import NamedTuple
from unittest import mock

import pytest

from fastrec.cli import main


class Result(NamedTuple):
    code: int
    out: str
    err: str


def fastrec(*arguments):
    """An exception that would reach the user as a traceback propagates, and fails the test.

    Without --device it runs on the CPU, so that a machine with a GPU gives the same results.
    """
    out, err = io.StringIO(), io.StringIO()
    hidden = nullcontext() if "--device" in arguments else mock.patch("torch.cuda.is_available", lambda: False)
    with hidden, redirect_stdout(out), redirect_stderr(err), pytest.raises(SystemExit) as exit_info:
        main([str(argument) for argument in arguments])
    return Result(exit_info.value.code or 0, out.getvalue(), err.getvalue())
