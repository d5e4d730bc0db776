"""The cases of `fastrec bench` under pytest-benchmark, which can save runs and compare them across commits."""

import pytest

from fastrec.benchmarks.machine import prepare_process
from fastrec.benchmarks.results import FASTREC, REFERENCE, STANDARD, TUNED
from fastrec.benchmarks.runner import Effort, release, run_workload
from fastrec.benchmarks.timing import synchronize


@pytest.fixture(scope="module")
def prepared(request):
    """A case's warm contenders, and a short run that has compared them and found each baseline's fastest form."""
    case, setup = request.param
    prepare_process()
    workload = case.workload(setup)
    result = run_workload(case, workload, setup, Effort(request.config.option.compile, seconds=0, rounds=1))
    yield {contender.name: contender for contender in workload.contenders}, result, setup.device
    release(setup.device)


@pytest.mark.parametrize("role", [FASTREC, STANDARD, TUNED, REFERENCE])
def test_case(benchmark, prepared, role):
    contenders, result, device = prepared
    assert result.failure is None
    fastest = result.fastest(role)
    if fastest is None:
        pytest.skip(f"no {role} baseline ran")

    def call():
        contenders[fastest.name].run()
        synchronize(device)

    benchmark.group = result.name
    benchmark.extra_info.update(form=fastest.name, working_bytes=fastest.working_bytes, shape=result.shape)
    benchmark(call)
