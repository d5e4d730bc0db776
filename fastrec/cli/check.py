"""`fastrec check`."""

from importlib import metadata
from platform import python_version

from typer import Exit

from fastrec import __version__
from fastrec.cli.options import Device


def check(device: Device = "auto") -> None:
    """Run every kernel forward and backward against the reference, on this machine."""
    import torch

    from fastrec.checking.accuracy import FLOORS, errors
    from fastrec.checking.examples import DEFAULT, SMALL, examples
    from fastrec.training import Runtime
    from fastrec_kernels.backends import choose

    where = Runtime.start(device).device
    backend, on_gpu = choose(where, torch.float32), where.type == "cuda"
    if backend == "reference":
        raise ValueError(
            f"there is nothing to check: {where} runs the reference and no kernel. "
            "Unset FASTREC_BACKEND; a GPU needs Triton, and an NVIDIA card must be Ampere or newer"
        )
    print(f"fastrec {__version__}, Python {python_version()},", ", ".join(map(_version, ("torch", "triton", "numba"))))
    print(f"device: {where} ({torch.cuda.get_device_name(where) if on_gpu else f'{torch.get_num_threads()} threads'})")
    print(f"\n{'operation':<26}{'backend':<11}{'dtype':<10}{'error':>8}{'allowed':>9}")
    interpreted = backend == "triton" and not on_gpu
    failures = 0
    for name, call in (examples(SMALL, 5, 70) if interpreted else examples(DEFAULT)).items():
        for dtype in FLOORS if backend == "triton" else [torch.float32]:  # the CPU kernels compute in float32 alone
            judged = errors(call, backend, where, dtype)
            wrong = [key for key, error in judged.items() if not error.passes]
            worst = judged[wrong[0]] if wrong else max(judged.values(), key=lambda error: error.found / error.allowed)
            verdict = f"MISMATCH in {', '.join(wrong)}" if wrong else "ok"
            kind = str(dtype).removeprefix("torch.")
            print(f"{name:<26}{backend:<11}{kind:<10}{worst.found:8.1e}{worst.allowed:9.1e}  {verdict}", flush=True)
            failures += bool(wrong)
    print(f"\n{failures} checks failed." if failures else "\nEvery output and gradient agrees with the reference.")
    if failures:
        raise Exit(1)


def _version(package: str) -> str:
    try:
        return f"{package} {metadata.version(package)}"
    except metadata.PackageNotFoundError:
        return f"no {package}"
