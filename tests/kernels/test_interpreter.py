"""With no GPU, every Triton kernel runs in the interpreter, against the same tests as the other backends."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.support.sites import INTERPRETED

pytest.importorskip("triton")


@pytest.mark.skipif(INTERPRETED, reason="this is that process")
@pytest.mark.parametrize("module", ["test_additive.py", "test_conv.py", "test_target.py", Path(__file__).name])
def test_in_a_process_of_its_own(module):
    command = [sys.executable, "-m", "pytest", "-q", "-k", "[interpreter", "-p", "no:cacheprovider"]
    done = subprocess.run(
        [*command, Path(__file__).with_name(module)],
        env=os.environ | {"TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
        timeout=1800,
    )
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("where", ["interpreter"] if INTERPRETED else [])
class TestTheInterpreter:
    def test_reaches_every_kernel(self, where):
        from fastrec.checking.accuracy import errors
        from fastrec.checking.ahead_of_time import all_kernels
        from fastrec.checking.examples import SMALL, examples
        from fastrec_kernels.rows.gpu import assert_valid
        from tests.support.guards import launched

        for call in examples(SMALL, 3, 20).values():
            assert all(error.passes for error in errors(call, "triton", "cpu", torch.float32).values())
        assert_valid("offsets", torch.tensor([0, 2, 2, 5]), 5, True)
        assert launched >= all_kernels()

    def test_the_check_passes_where_rounding_crosses_a_kink(self, where):
        from fastrec.checking.accuracy import errors
        from fastrec.checking.examples import DEFAULT, examples

        judged = errors(examples(DEFAULT)["TargetAttention, fused"], "triton", "cpu", torch.float16)
        assert all(error.passes for error in judged.values())

    def test_guards_notice_a_store_out_of_bounds(self, where):
        from fastrec_kernels.conv.gpu_sequences import _neighbours

        with pytest.raises(Exception, match="out of bounds"):
            _neighbours[1, 1](torch.tensor([0, 4]), None, None, torch.empty(3, 3, dtype=torch.int32), 1, 4, 1, 128, 4)
