"""`fastrec bench`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from fastrec.cli.options import Device

Cases = Annotated[
    list[str] | None, Argument(metavar="[CASE ...]", help="Names, their first words, globs, `targets` or `all`.")
]
Precision = Annotated[str | None, Option(help="fp32, bf16 or fp16. The default is bf16 on a GPU, else fp32.")]
Shape = Annotated[
    list[str] | None, Option(metavar="NAME=VALUE", help="Your own size, such as batch=256 or hidden=64,32. Repeatable.")
]
Baselines = Annotated[str, Option(help="all, none, or some of standard,tuned,reference.")]
Seconds = Annotated[float, Option(min=0, max=3600, help="Keep timing each case for this long.")]
Rounds = Annotated[int, Option(min=1, help="Time each contender at least this often.")]
Profile = Annotated[bool, Option("--profile", help="Show where fastrec's time goes in each case.")]
Tiny = Annotated[bool, Option("--tiny", help="Rehearse on tiny shapes. The figures mean nothing.")]


def bench(
    cases: Cases = None,
    device: Device = "auto",
    dtype: Precision = None,
    autocast: Annotated[bool, Option("--autocast", help="Keep the layers in fp32, and run under autocast.")] = False,
    with_compile: Annotated[bool, Option("--compile", help="Add torch.compile's baselines. Takes minutes.")] = False,
    shape: Shape = None,
    baselines: Baselines = "all",
    threads: Annotated[int | None, Option(min=1, max=1024, help="CPU threads, for every contender.")] = None,
    seconds: Seconds = 2.0,
    rounds: Rounds = 3,
    json: Annotated[Path | None, Option(metavar="FILE", help="Write the results here, after each case.")] = None,
    plot: Annotated[Path | None, Option(metavar="FILE", help="Draw the ratios: .svg, .png or .pdf.")] = None,
    profile: Profile = False,
    tiny: Tiny = False,
    default_allocator: Annotated[
        bool, Option("--default-allocator", help="Leave malloc as it is, which slows the baselines most.")
    ] = False,
    list_cases: Annotated[bool, Option("--list", help="Show the cases and their sizes, and run nothing.")] = False,
) -> None:
    """Measure fastrec beside PyTorch on this machine."""
    import torch

    from fastrec.benchmarks import machine, options, terminal
    from fastrec.benchmarks.cases import select
    from fastrec.benchmarks.plot import check_plot_path, plot_ratios
    from fastrec.benchmarks.results import Report
    from fastrec.benchmarks.runner import Effort, run_case

    setup = options.make_setup(device, dtype, autocast)
    chosen = select(cases or (["all"] if list_cases else []), gpu=setup.device.type == "cuda")
    chosen = options.reshape(chosen, shape or [], tiny)
    if list_cases:
        terminal.print_cases(chosen)
        return
    effort = Effort(with_compile, options.roles(baselines), seconds, rounds, show_profile=print if profile else None)
    if plot:
        check_plot_path(plot)
    if json and json.is_file() and json.stat().st_size:
        Report.read(json)  # earlier results are replaced, but no other file is
    if threads:
        torch.set_num_threads(threads)

    report = Report(machine.describe(setup, machine.prepare_process(not default_allocator)))
    if json and not json.is_file():
        report.write(json)  # a path that cannot be written shows now
    report.limits = None if tiny else machine.measure_limits(setup)
    terminal.print_machine(report)
    for case in chosen:
        with terminal.working_on(case.name):
            report.results.append(run_case(case, setup, effort, report.limits))
        terminal.print_result(report.results[-1])
        if json:
            report.write(json)
    terminal.print_summary(report)
    if plot:
        plot_ratios([report], plot)
    if any(result.failure for result in report.results):
        raise typer.Exit(1)
