import pytest

from bench import shapes, sweep_hosts, sweeping
from fastrec.adapters import naml
from fastrec.benchmarks.case import Setup
from fastrec.benchmarks.results import Measurement
from fastrec.benchmarks.runner import Effort, run_case
from tests.support.results import measured, result


def test_the_sweeps_shapes_are_seeded_bounded_and_wide_ranging():
    families = shapes.families()
    draws = [shapes.draw(families, 0, number) for number in range(400)]
    assert draws[17] == shapes.draw(families, 0, 17) != shapes.draw(families, 1, 17)
    assert {draw.case.title for draw in draws} == {case.name for family in families.values() for case in family}
    sizes = [draw.case.shape for draw in draws]
    assert 0.8 * shapes.MAX_ELEMENTS < max(shapes.cost(shape)[0] for shape in sizes) <= shapes.MAX_ELEMENTS
    for name, low, high in ("batch", 1, 6000), ("length", 1, 50_000), ("dim", 8, 900):
        assert min(shape[name] for shape in sizes) == low and max(shape[name] for shape in sizes) > high
    assert {shape["dim"] % 2 for shape in sizes} == {0, 1}
    assert {min(shape.get("candidates", 1), 100) for shape in sizes} > {1, 100}
    assert {shape["skew"] for shape in sizes} > {0, 2}
    assert {(draw.threads, draw.case.shape["training"]) for draw in draws} == {(t, m) for t in (1, 2) for m in (0, 1)}


def test_each_of_namls_adapters_has_a_case():
    assert {case.name.split("-")[0] for case in sweep_hosts.cases()} == {
        a.name.split()[0].lower() for a in naml.ADAPTERS
    }
    assert len(sweep_hosts.cases()) == len(naml.ADAPTERS)


@pytest.mark.parametrize("case", sweep_hosts.cases()[3:], ids=lambda case: case.name)
def test_a_hosts_case_is_compared_and_timed(case):
    small = case.reshaped({"dim": 9, "filters": 8, "hidden": 7, "fill": 0.5})
    found = run_case(small, Setup(), Effort(baselines=["standard"], seconds=0, rounds=1, memory=False))
    assert not found.failure and found.compared_with == "standard" and found.speedup("standard")


def against(name, ours, theirs, **others):
    return result(measured("fastrec", ours), measured("standard", theirs), name=name, **others)


def test_the_sweep_lists_the_worst_gaps_first():
    results = [
        against("cnn-0", 1.0, 8.0),
        against("cnn-1", 40e-6, 10e-6),  # four times as slow, but within 50 µs
        against("cnn-2", 1.0, 0.5),
        against("pooling-3", 1.05, 1.0),
        against("pooling-4", 1.0, 9.0, error="wrong"),
        against("pooling-5", 1.0, None),
    ]
    names = [each.name for each in sweeping.worst_first(results)]
    assert names == ["pooling-4", "cnn-2", "cnn-1", "pooling-3", "cnn-0"]
    assert sweeping.by_layer(results)[:2] == [
        ["cnn", "3", "1.00×", "0.25×", "1", "0"],
        ["pooling", "2", "0.95×", "0.95×", "0", "1"],
    ]


@pytest.mark.parametrize(("theirs", "fails"), [("one row", False), ("out of memory", True), (None, True)])
def test_an_error_is_no_failure_only_if_eager_pytorch_raises_it_too(theirs, fails):
    both = result(Measurement("fastrec", "fastrec", error="one row"), Measurement("standard", "standard", error=theirs))
    assert bool(sweeping.without_shared_errors(both).failure) == fails
