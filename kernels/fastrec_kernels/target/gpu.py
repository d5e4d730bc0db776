"""Target attention's scores on the GPU."""

from fastrec_kernels.target.gpu_folded import folded_linear, folded_linear_backward
from fastrec_kernels.target.gpu_fused import mlp_score, mlp_score_backward
from fastrec_kernels.target.gpu_layers import act_linear, act_linear_backward

__all__ = [
    "act_linear",
    "act_linear_backward",
    "folded_linear",
    "folded_linear_backward",
    "mlp_score",
    "mlp_score_backward",
]
