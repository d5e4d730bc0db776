"""What a log's histories look like, what truncation throws away, and what the whole history would cost."""

from fastrec.profiling.profiler import profile
from fastrec.profiling.report import Profile

__all__ = ["Profile", "profile"]
