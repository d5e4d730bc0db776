"""Starts a compiled kernel on an OpenMP team from machine code, so that no thread of the team needs the GIL."""

import zlib
from typing import Any, cast

from llvmlite import ir
from numba import types
from numba.core import cgutils

from fastrec_kernels.cpu.emit import INT, SIZE, intrinsic

_WORKER = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t])
_START_TEAM = ir.FunctionType(ir.VoidType(), [_WORKER.as_pointer(), cgutils.voidptr_t, INT, INT])  # GOMP_parallel
_KERNEL, _TASKS, _NEXT_TASK, _STATUS, _EXCEPTION, _ARGUMENTS = range(6)  # the fields of a job


@intrinsic
def type_code(_: Any, args: Any) -> Any:
    """A number that stands for the types of `args`, the same in every process."""
    name = str(args).encode()
    code = zlib.crc32(name) << 31 ^ zlib.adler32(name)
    return types.int64(args), lambda *_: SIZE(code)


def _borrowed(context: Any, builder: Any, kind: Any, value: Any) -> Any:
    """The value with arrays that count no references: the threads would fight over the counters."""
    if isinstance(kind, types.BaseTuple):
        parts = zip(cast(Any, kind), cgutils.unpack_tuple(builder, value), strict=True)
        return context.make_tuple(builder, kind, [_borrowed(context, builder, *part) for part in parts])
    if isinstance(kind, types.Array):
        array = context.make_array(kind)(context, builder, value)
        array.meminfo = array.meminfo.type(None)
        return array._getvalue()
    return value


def _define_worker(context: Any, module: Any, job_type: Any, kinds: Any) -> Any:
    """What each thread runs: take tasks until none is left, and keep the exception of one that fails."""
    worker = ir.Function(module, _WORKER, module.get_unique_name("worker"))
    worker.linkage = "internal"
    builder = ir.IRBuilder(worker.append_basic_block())
    job = builder.bitcast(worker.args[0], job_type.as_pointer())
    fields = [cgutils.gep_inbounds(builder, job, 0, field) for field in range(len(job_type))]
    take, run, done = (worker.append_basic_block() for _ in range(3))
    builder.branch(take)

    builder.position_at_end(take)
    task, tasks = builder.atomic_rmw("add", fields[_NEXT_TASK], SIZE(1), "monotonic"), builder.load(fields[_TASKS])
    builder.cbranch(builder.icmp_signed("<", task, tasks), run, done)

    builder.position_at_end(run)
    kinds = types.intp, types.intp, *kinds
    args = task, tasks, *cgutils.unpack_tuple(builder, builder.load(fields[_ARGUMENTS]))
    kernel_type = context.call_conv.get_function_type(types.none, kinds)
    kernel = builder.inttoptr(builder.load(fields[_KERNEL]), kernel_type.as_pointer())
    status, _ = context.call_conv.call_function(builder, kernel, types.none, kinds, args)
    with builder.if_then(status.is_error, likely=False):
        builder.store(status.code, fields[_STATUS])
        builder.store(status.excinfoptr, fields[_EXCEPTION])
    builder.branch(take)

    builder.position_at_end(done)
    builder.ret_void()
    return worker


@intrinsic
def run_on_team(_: Any, start_team: Any, threads: Any, kernel: Any, tasks: Any, args: Any) -> Any:
    """Call `kernel(task, tasks, *args)` for each task. `start_team` and `kernel` are addresses."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        start_team, threads, kernel, tasks, arguments = values
        exception_type = context.call_conv.get_function_type(types.none, ()).args[1].pointee
        fields = [kernel, tasks, SIZE(0), INT(0), exception_type(None), _borrowed(context, builder, args, arguments)]
        job = cgutils.alloca_once_value(builder, cgutils.make_anonymous_struct(builder, fields))
        worker = _define_worker(context, builder.module, job.type.pointee, args)
        shared = builder.bitcast(job, cgutils.voidptr_t)
        start = builder.inttoptr(start_team, _START_TEAM.as_pointer())
        builder.call(start, [worker, shared, builder.trunc(threads, INT), INT(0)])
        outcome = (builder.load(cgutils.gep_inbounds(builder, job, 0, field)) for field in (_STATUS, _EXCEPTION))
        status = context.call_conv._get_return_status(builder, *outcome)
        with builder.if_then(status.is_error, likely=False):
            context.call_conv.return_status_propagate(builder, status)

    return types.void(*[types.intp] * 4, args), generate
