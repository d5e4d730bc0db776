"""A compiler pipeline that leaves loops of unknown length rolled.

The kernels' inner loops take a few vectors. LLVM would unroll each up to eight times and add a loop for the rest, which
is slower to run and to compile. Its option against that would hold for the whole process, so the loops are marked.
"""

from typing import Any

from llvmlite import ir
from numba.core import compiler, compiler_machinery, lowering, typed_passes


class _Lower(lowering.Lower):
    def post_lower(self) -> None:
        """LLVM reads the mark from a loop's last branch, and ignores it on the others."""
        super().post_lower()
        module: Any = self.module
        mark = ir.MDValue(module, [], name=str(len(module.metadata)))
        mark.operands = mark, module.add_metadata(["llvm.loop.unroll.runtime.disable"])
        for block in self.function.blocks:
            if isinstance(block.terminator, ir.Branch | ir.ConditionalBranch):
                block.terminator.set_metadata("llvm.loop", mark)


@compiler_machinery.register_pass(mutates_CFG=True, analysis_only=False)
class _Lowering(typed_passes.NativeLowering):
    _name = "fastrec_lowering"
    lowering_class: Any = _Lower


class RolledLoops(compiler.CompilerBase):
    def define_pipelines(self) -> list[Any]:
        pipeline = compiler.DefaultPassBuilder.define_nopython_pipeline(self.state)
        pipeline.passes = [
            (_Lowering if each is typed_passes.NativeLowering else each, name) for each, name in pipeline.passes
        ]
        pipeline.finalize()
        return [pipeline]
