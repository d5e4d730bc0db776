import json

import pytest

from fastrec.benchmarks import wording
from fastrec.benchmarks.results import Report, Target
from tests.support.results import measured, report, result


def test_speed_counts_a_baselines_fastest_form_and_memory_its_leanest():
    found = result(
        measured("fastrec", 0.1, peak_bytes=120, gradient_bytes=100),
        measured("standard", 0.9, peak_bytes=300, gradient_bytes=100),
        measured("standard compiled", 0.5, peak_bytes=900, gradient_bytes=100),
        least_seconds=0.06,
    )
    assert (found.speedup("standard"), found.speedup("tuned")) == (5, None)
    assert (found.memory_share("standard"), found.limit_share) == (0.1, 0.6)
    verdicts = {
        Target("speed", 5): "met",
        Target("speed", 6): "missed",
        Target("speed", 1, "tuned"): "not measured",
        Target("memory", 0.1): "met",
        Target("memory", 0.09): "missed",
        Target("limit", 0.55): "met",
        Target("limit", 0.65): "missed",
    }
    assert {target: found.verdict(target) for target in verdicts} == verdicts


def test_a_target_is_not_met_against_a_baseline_that_ran_in_part():
    found = result(measured("fastrec", 0.1), measured("standard", 0.9), measured("standard compiled", None))
    assert found.verdict(Target("speed", 5)) == "met in part"


@pytest.mark.parametrize("wrong", ["fastrec", "standard"])
def test_a_mismatch_on_either_side_meets_no_target(wrong):
    sides = {"fastrec": 0.1, "standard": 0.9}
    found = result(*(measured(n, t, mismatch="differs" if n == wrong else None) for n, t in sides.items()))
    assert (found.failure, found.verdict(Target("speed", 2))) == (f"{wrong}: differs", "not measured")


def test_the_file_holds_each_target_beside_its_measurement_and_reads_back(tmp_path):
    written = report(result(measured("fastrec", 0.25), measured("standard", 0.5), targets=[Target("speed", 3)]))
    written.write(tmp_path / "run.json")
    assert Report.read(tmp_path / "run.json") == written
    assert json.loads((tmp_path / "run.json").read_text())["results"][0]["targets"] == [
        {"kind": "speed", "value": 3, "baseline": "standard", "measured": 2, "verdict": "missed"}
    ]


@pytest.mark.parametrize("text", ["not JSON", "[]", '{"format": 1}', '{"format": 99}'])
def test_another_file_is_refused_by_name(tmp_path, text):
    (tmp_path / "other.json").write_text(text)
    with pytest.raises(ValueError, match=r"cannot read .*other\.json as benchmark results"):
        Report.read(tmp_path / "other.json")


def test_figures_have_three_digits_and_a_fitting_unit():
    assert [wording.duration(t) for t in (3e-7, 0.012345, 2, None)] == ["0.30 µs", "12.3 ms", "2.00 s", "–"]
    assert [wording.size(n) for n in (0, 123_456_789)] == ["0.00 kB", "123 MB"]
    assert [wording.times(9.996), wording.percent(0.039), wording.percent(0.55)] == ["10.0×", "3.9%", "55%"]
