import pytest
import torch

from fastrec_kernels.backends import backend
from fastrec_kernels.conv.dropout import kept
from fastrec_kernels.dropout.op import dropout


@pytest.mark.parametrize("shape", [(0, 5), (3, 1), (40, 17), (900, 300)])
def test_forward_and_backward_draw_the_defined_mask_from_torchs_seed(shape):
    values, d_out = torch.randn(shape, requires_grad=True), torch.randn(shape)
    torch.manual_seed(1)
    factor = kept(torch.randint(2**31, ()), 0.2, *shape) / 0.8
    torch.manual_seed(1)
    with backend("numba"):
        out = dropout(values, 0.2)
    out.backward(d_out)
    torch.testing.assert_close(out, values * factor)
    torch.testing.assert_close(values.grad, d_out * factor)
