"""`Rows`: the one form that padded, packed and gathered input takes on its way to a kernel."""

from fastrec_kernels.rows.form import Rows, rows_of

__all__ = ["Rows", "rows_of"]
