"""Compiles every Triton kernel for one architecture, and judges the result. CMakeLists.txt runs this.

python -m fastrec.checking.ahead_of_time compile ARCH FOLDER
python -m fastrec.checking.ahead_of_time judge FOLDER
"""

import inspect
import json
import pkgutil
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
import typer

import fastrec_kernels
from fastrec.checking.accuracy import Call, results
from fastrec.checking.examples import DEFAULT, LARGEST, Sizes, examples
from fastrec.nn import TextEncoder
from fastrec_kernels.gpu.offline import SHARED_KB, compile_launch, rehearsing, resources
from fastrec_kernels.rows.gpu import assert_valid

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


def rehearse(arch: str, sizes: Sizes, dtype: torch.dtype, take: Callable[..., None], *shape: int) -> None:
    """Hand `take` every launch of every example, forward and backward."""
    calls = examples(sizes, *shape)
    encoder, arguments = calls["TextEncoder, word table"]
    words = encoder.get_parameter("embedding.weight").shape[0]
    calls["dropout"] = Call(TextEncoder(words, sizes.word, sizes.filters, 3, sizes.hidden), arguments)
    with rehearsing(arch, take):
        for call in calls.values():
            results(call.to("cpu", dtype))
        for rising in False, True:  # only tensors on a card are checked by a kernel
            assert_valid("ids", arguments["offsets"], 0, rising)


def all_kernels() -> set[str]:
    """The names of the functions that a launch can start: those that read their program's id."""
    found = set()
    for module in pkgutil.walk_packages(fastrec_kernels.__path__, "fastrec_kernels."):
        if ".gpu" in module.name:
            for name, value in vars(import_module(module.name)).items():
                source = inspect.getsource(value.fn) if hasattr(value, "fn") else ""  # compiled or interpreted
                if any(mark in source for mark in ("tl.program_id", "= own_tile(")):
                    found.add(name)
    found.remove("own_tile")  # which also fails if this search stops finding anything
    return found - {"own_columns"}


@app.command("compile")
def compile_all(arch: str, folder: Path) -> None:
    """Leave the binaries, resources.json and the table resources.md in FOLDER."""
    if arch not in SHARED_KB:
        raise typer.BadParameter(f"unknown architecture {arch}: choose among {', '.join(SHARED_KB)}")
    folder.mkdir(parents=True, exist_ok=True)
    rows: dict[str, dict[str, Any]] = {}
    for label, sizes in ("default", DEFAULT), ("largest", LARGEST):
        for dtype in torch.bfloat16, torch.float32:
            case = {"arch": arch, "sizes": label, "dtype": str(dtype).removeprefix("torch.")}

            def take(*launch: Any, case: dict[str, str] = case, **constants: Any) -> None:
                compiled = compile_launch(arch, *launch, **constants)
                kind = "cubin" if "cubin" in compiled.asm else "hsaco"
                file = f"{compiled.name.lstrip('_')}-{compiled.hash[:8]}.{kind}"
                if file not in rows:
                    (folder / file).write_bytes(compiled.asm[kind])
                    rows[file] = case | {"kernel": compiled.name, "file": file} | resources(compiled)._asdict()

            rehearse(arch, sizes, dtype, take, 4, 32)
    table = list(rows.values())
    lines = [table[0], ["---"] * len(table[0]), *(row.values() for row in table)]
    (folder / "resources.md").write_text("".join(f"| {' | '.join(map(str, line))} |\n" for line in lines))
    (folder / "resources.json").write_text(json.dumps(table, indent=1))


def faults(table: list[dict[str, Any]], expected: set[str]) -> list[str]:
    found = [f"{name} was never launched" for name in sorted(expected - {row["kernel"] for row in table})]
    for row in table:
        where = f"{row['file']} ({row['arch']}, {row['sizes']} sizes, {row['dtype']})"
        if row["shared_bytes"] > SHARED_KB[row["arch"]] * 1024:
            found.append(f"{where} needs {row['shared_bytes']:,} bytes of shared memory")
        if (row["sizes"], row["dtype"]) == ("default", "bfloat16"):
            if row["spilled_bytes"]:
                found.append(f"{where} spills {row['spilled_bytes']:,} bytes")
            if row["multiplies"] and not row["matrix_instruction"]:
                found.append(f"{where} multiplies without tensor cores")
    return found


@app.command()
def judge(folder: Path) -> None:
    """Fail if a kernel is missing or does not fit; or, at the default sizes in bf16, spills or has no tensor cores."""
    table = json.loads((folder / "resources.json").read_text())
    found = faults(table, all_kernels())
    print("\n".join([*found, f"{len(table)} binaries, {len(found)} faults"]))
    raise typer.Exit(bool(found))


if __name__ == "__main__":
    app()
