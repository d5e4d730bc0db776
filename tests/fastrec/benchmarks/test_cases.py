"""Every case on tiny shapes. The baselines are written independently of fastrec, so agreeing with it tests both."""

from importlib.util import find_spec

import pytest
import torch

from fastrec import backend
from fastrec.benchmarks.case import Setup
from fastrec.benchmarks.cases import all_cases, select
from fastrec.benchmarks.options import make_setup, reshape
from fastrec.benchmarks.results import COMPILED, Target
from fastrec.benchmarks.runner import Effort, run_case

QUICK = Effort(seconds=0, rounds=1, memory=False)


def own_cases(gpu):
    """Without the adapters' cases. Histories of 50 and of 1,000 make the same tiny case."""
    cases = [case for case in all_cases(gpu) if not case.name.startswith("accelerate")]
    return [pytest.param(case, id=case.name) for case in cases if not case.name.endswith(("-50", "-16384"))]


def assert_agreement(case, setup, settings=()):
    found = run_case(reshape([case], settings, tiny=True)[0], setup, QUICK)
    assert found.failure is None
    assert [m.error for m in found.measurements if m.error] == []
    assert found.measurements[0].difference is not None
    assert all(m.timing for m in found.measurements if not m.name.endswith(COMPILED))
    assert set(case.compiles) <= {m.role for m in found.measurements if m.name.endswith(COMPILED)}
    assert {target.baseline for target in case.targets} <= {m.role for m in found.measurements}


@pytest.mark.parametrize("case", own_cases(gpu=False))
def test_contenders_agree(case):
    if case.name.startswith("aggregate") and not (find_spec("polars") and find_spec("duckdb")):
        pytest.skip("needs Polars and DuckDB")
    with backend("reference"):
        assert_agreement(case, Setup())


@pytest.mark.parametrize("case", select(["accelerate"], gpu=False), ids=lambda case: case.name)
def test_accelerated_hosts_agree_with_their_stock_twins(case):
    assert_agreement(case, Setup())


@pytest.mark.parametrize("case", own_cases(gpu=True))
def test_the_gpus_cases_agree_in_bf16_on_the_cpu(case):
    with backend("reference"):
        assert_agreement(case, Setup(dtype=torch.bfloat16))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("cnn-train-real", "windows=2,3 pool=max"),
        ("encoder-train-real", "window=4 dropout=0"),
        ("target-train-real-50", "candidates=3 softmax=false activation=silu hidden=9,7,5"),
        ("dice-train-real-50", "training=false"),
        ("partitioned-train-real", "candidates=1 softmax=false"),
    ],
)
def test_contenders_agree_on_a_users_options(name, settings):
    with backend("reference"):
        assert_agreement(select([name], gpu=False)[0], Setup(), [settings])


def test_mixed_precision_reaches_every_contender():
    (case,) = reshape(select(["pooling-train-real"], gpu=False), [], tiny=True)
    with backend("reference"):
        for contender in case.workload(make_setup("cpu", None, autocast=True)).contenders:
            if not contender.compiled:
                outputs = contender.run()
                assert (outputs["output"].dtype, outputs["d_x"].dtype) == (torch.bfloat16, torch.float32)


def test_the_encoder_is_timed_with_its_dropout_and_compared_without():
    (case,) = reshape(select(["encoder-train-real"], gpu=False), [], tiny=True)
    with backend("reference"):
        for contender in case.workload(Setup()).contenders[:2]:
            assert torch.equal(contender.outputs()["output"], contender.outputs()["output"])
            assert not torch.equal(contender.run()["output"], contender.run()["output"])


@pytest.mark.parametrize("name", ["naml-step", "dinmp-step"])
def test_every_contenders_step_learns(name):
    (case,) = reshape(select([name], gpu=False), ["dropout=0"] * (name == "naml-step"), tiny=True)
    with backend("reference"):
        for contender in case.workload(Setup()).contenders[:2]:
            losses = [contender.run() for _ in range(9)]
            assert losses[8] < losses[4] < losses[0]  # the same batch each time


def test_operations_are_counted_on_valid_rows_only():
    (case,) = reshape(select(["pooling-train-real"], gpu=False), ["batch=10 length=10 dim=4 hidden=3 fill=0.5"])
    workload = case.workload(Setup())
    assert (workload.items, workload.operations) == (50, 3 * 2 * 50 * 4 * 3)


def test_names_are_distinct_and_every_baseline_with_a_target_can_be_compiled():
    for gpu in False, True:
        names = [case.name for case in all_cases(gpu)]
        assert len(set(names)) == len(names)
    for case in select(["pooling", "cnn", "encoder", "target", "dice", "naml", "dinmp"], gpu=False):
        assert {target.baseline for target in case.targets} <= set(case.compiles)


def test_selection_by_first_words_and_by_glob():
    def names(*patterns):
        return [case.name for case in select(patterns, gpu=False)]

    assert names("CNN") == ["cnn-train-real", "cnn-train-full"]
    assert names("dice-*-real-50", "dinmp-step") == ["dice-train-real-50", "dinmp-step"]
    assert set(names()) < set(names("targets")) < set(names("all"))


def test_another_shape_has_no_targets():
    cases = select(["pooling-train-real", "dinmp-serve"], gpu=False)
    pooling, serving = reshape(cases, ["dim=17"])
    assert (pooling.shape["dim"], pooling.targets, serving.targets) == (17, (), (Target("speed", 10),))
