import torch
from hypothesis import given
from hypothesis import strategies as st

from fastrec_kernels.repeats import op, reference
from tests.support.sites import quick


def test_the_longer_end_run_is_cut():
    x = torch.tensor([[1.0, 2, 2, 0, 0], [7, 7, 7, 3, 3], [5, 5, 5, 5, 5]])[..., None]
    mask = torch.tensor([[1, 1, 1, 0, 0], [1, 1, 1, 1, 1], [1, 0, 0, 0, 0]]).bool()
    for rows, copies, repeated, dropped in reference.collapse_runs(x, mask), op.collapse_runs(x, mask, 0):
        assert rows.values[:, 0].tolist() == [1, 2, 2, 0, 7, 3, 3, 5, 5] and rows.offsets.tolist() == [0, 4, 7, 9]
        assert copies.tolist() == [1, 1, 1, 0, 3, 1, 1, 1, 0]
        assert repeated[:, 0].tolist() == [0, 7, 5] and dropped.tolist() == [1, 2, 3]
    assert op.collapse_runs(x, mask, 7) is None


@quick
@given(batch=st.integers(1, 9), length=st.integers(1, 6), dim=st.sampled_from([1, 17]), masked=st.booleans())
def test_the_kernel_is_the_reference(batch, length, dim, masked):
    torch.manual_seed(0)
    x = torch.randn(2, dim)[torch.randint(2, (batch, length))].requires_grad_()
    mask = torch.rand(batch, length) < 0.7 if masked else None

    def observe(found):
        loss = found.rows.values.cumsum(0).sum() + found.repeated.square().sum()
        return found.rows[:3], found[1:], torch.autograd.grad(loss, x)

    torch.testing.assert_close(observe(op.collapse_runs(x, mask, 0)), observe(reference.collapse_runs(x, mask)))
