"""Fetches the next block's memory while the present block is being computed.

A block is read in one burst and then worked on for a long time, so the CPU's own prefetcher leaves the memory idle
and then waits for it. Here the cache lines that the next block needs are listed, and the inner loops ask for one at
each step. Asking for dozens at once would fill the queue of cache misses, and stall the loop just the same.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from fastrec_kernels.cpu import emit
from fastrec_kernels.cpu.emit import SIZE, intrinsic
from fastrec_kernels.cpu.jit import helper

NEXT, END, PACE, FIRST_LINE = range(4)  # the list begins with its own state
MOST_LINES = 4096  # more would push a block's own buffers out of the second-level cache
LINE_BYTES = 64
FRACTION = 16  # bits. Positions in the list have a fraction, so that a loop can take several steps for a line
Ticket = tuple[
    np.intp, int, int
]  # a loop's part of the list: the list's address, a position, and its change at each step


@helper
def new_list() -> np.ndarray:
    ahead = np.empty(FIRST_LINE + MOST_LINES + 1, np.int64)
    ahead[END] = FIRST_LINE
    begin(ahead, np.intp(0))
    return ahead


@helper
def expect(ahead: np.ndarray, address: int, size: int) -> None:
    """List the lines that hold these bytes."""
    end, first = np.uintp(ahead[END]), address // LINE_BYTES
    count = max(0, min((address + size - 1) // LINE_BYTES + 1 - first, FIRST_LINE + MOST_LINES - ahead[END]))
    for line in range(count):
        ahead[end + np.uintp(line)] = (first + line) * LINE_BYTES
    ahead[END] += count


@helper
def begin(ahead: np.ndarray, cycles: int) -> None:
    """Spread what has been listed over this much work."""
    ahead[ahead[END]] = ahead.ctypes.data  # what is asked for once the list has run out
    ahead[NEXT], ahead[PACE] = FIRST_LINE << FRACTION, ((ahead[END] - FIRST_LINE) << FRACTION) // (cycles + 1)


@helper
def claim(ahead: np.ndarray, steps: int, cycles: int) -> Ticket:
    """The lines for a loop of so many steps, each of about so many cycles."""
    position, left = ahead[NEXT], (ahead[END] << FRACTION) - ahead[NEXT]
    pace = min(ahead[PACE] * cycles, 1 << FRACTION)
    if pace * steps > left:
        pace = left // steps
    ahead[NEXT] = position + pace * steps
    return np.intp(ahead.ctypes.data), position, pace


def emit_fetch(builder: ir.IRBuilder, ticket: list[ir.Value], step: ir.Value) -> None:
    address, position, pace = ticket
    entry = builder.lshr(builder.add(position, builder.mul(step, pace)), SIZE(FRACTION))
    line = builder.load(builder.gep(builder.inttoptr(address, SIZE.as_pointer()), [entry]))
    emit.prefetch(builder, builder.inttoptr(line, cgutils.voidptr_t))


@intrinsic
def fetch(_: Any, ticket: Any, step: Any) -> Any:
    """Ask for the line that is due at this step of a loop."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        emit_fetch(builder, cgutils.unpack_tuple(builder, args[0]), args[1])

    return types.void(ticket, types.intp), generate
