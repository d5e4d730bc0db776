import copy

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fastrec.data.events import DAY
from fastrec.models import DIN, DINMP, EDIN
from fastrec.models.din import MODELS, BatchBuilder, Candidates, DinOptions, Tables
from fastrec.models.din.options import format_edges, parse_edges
from fastrec.models.din.serving import serve
from fastrec.training import Runtime, Stepper
from fastrec.training.din import DinTask
from fastrec.training.transfer import to_device
from tests.support import plain_din
from tests.support.din_logs import SMALL, START, log_of, random_events
from tests.support.processes import run_python

EVENTS = random_events(70)
SHOPS = [f"shop{time // DAY % 3}" for _, _, time, _ in EVENTS]
LOG = log_of(EVENTS, features={"shop": SHOPS})
GROUPS = {"category_groups": 2, "time_edges": "1d,4d,14d"}
VARIANTS = [
    ("din", {"last": 4}),
    ("din", {"last": 0, "preset": "paper", "activation": "dice"}),
    ("edin", {}),
    ("edin", {"form": "count", "key": "category"}),
    ("edin", {"form": "time", "softmax": False, "last": 6}),
    ("dinmp", {}),
    ("dinmp", GROUPS | {"preset": "paper"}),
    ("dinmp", GROUPS | {"windows": "nested", "softmax": False}),
    ("dinmp", GROUPS | {"windows": "nested", "weighted": True}),
    ("dinmp", GROUPS | {"windows": "disjoint", "whole": False, "weighted": False}),
    ("dinmp", GROUPS | {"combine": "attention"}),
    ("dinmp", {"time_edges": "none", "category_groups": {"x": ["a", "c"], "y": ["unknown"]}}),
    ("dinmp", {"category_groups": 0, "form": "time"}),
]


def build(name, changes):
    """Fitted on the first days only, so that later items, categories and features are unseen."""
    options = DinOptions.of(name, **SMALL | changes)
    tables = Tables.fit(LOG, options, np.flatnonzero(LOG.samples.time < START + 5 * DAY))
    assert len(tables.items) < len(LOG.items)
    model = MODELS[name](*tables.sizes, options).eval()
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.4)
    return model, BatchBuilder(LOG, options, tables)


@pytest.mark.parametrize(("name", "changes"), VARIANTS)
def test_logits_and_gradients_follow_the_definition(name, changes):
    model, builder = build(name, changes)
    exact, samples = copy.deepcopy(model).double(), LOG.samples
    rows, donors = np.array([0, 9, 15, 40, len(LOG) - 1]), np.array([3, 8, 20, 2, 30])
    users, items = LOG.users.decode(samples.user), LOG.items.decode(samples.item)
    categories, shops = LOG.categories.decode(samples.category), LOG.features["shop"].decode(samples.features[:, 0])

    def plain(row, donor):
        sample = users[row], int(samples.time[row]), items[donor], categories[donor], [shops[row]]
        return plain_din.logit(exact, builder.tables, EVENTS, *sample)

    expected = torch.stack([plain(row, each) for row, donor in zip(rows, donors, strict=True) for each in (row, donor)])
    logits = model(builder.from_rows(rows, donors)).flatten()
    torch.testing.assert_close(logits.double(), expected, rtol=1e-4, atol=1e-4)
    weights = torch.randn(len(logits))
    (logits @ weights).backward()
    (expected @ weights.double()).backward()
    for (label, found), wanted in zip(model.named_parameters(), exact.parameters(), strict=True):
        assert (found.grad - wanted.grad).norm() <= 1e-4 * wanted.grad.norm() + 1e-5, label


@pytest.mark.parametrize(("name", "changes"), VARIANTS)
def test_with_no_history_every_parameter_still_has_a_finite_gradient(name, changes):
    """DistributedDataParallel waits for each of them."""
    model, builder = build(name, changes)
    model.train()(builder.from_rows(LOG.offsets[:2])).sum().backward()
    assert [label for label, parameter in model.named_parameters() if not parameter.grad.isfinite().all()] == []


@pytest.mark.parametrize("changes", [{}, {"combine": "attention", "windows": "nested"}])
def test_bf16_stays_close(changes):
    model, builder = build("dinmp", GROUPS | changes)
    batch = builder.from_rows(np.arange(len(LOG)))
    with torch.autocast("cpu", torch.bfloat16):
        logits = model(batch)
    logits.sum().backward()
    assert (logits - model(batch)).norm() < 0.05 * logits.norm()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def served_and_exact(model, builder, user, items):
    """From the serving kernels, which may decline with None, and from the model in float64."""
    keys = builder.history(np.array([user]), np.array([START + 30 * DAY]))
    candidates = builder.candidates(items, builder.log.category_of(items))
    features = np.ones((1, len(builder.tables.features)), np.int32)
    batch = builder.from_keys(keys, Candidates._make(column[None] for column in candidates), features)
    exact = copy.deepcopy(model).double()(batch)[0].detach().numpy()
    return serve(model, builder, keys, candidates, features[0]), exact


@pytest.fixture(params=[False, True], ids=["plain", "paired"])
def either_product(request, monkeypatch):
    monkeypatch.setattr("fastrec_kernels.serving.cpu_pairing.PAYS", request.param)


SERVED = [
    *(variant for variant in VARIANTS if "combine" not in variant[1]),
    ("dinmp", {"hidden": (), "head": ()}),
    ("dinmp", {"hidden": (9,), "activation": "sigmoid", "item_dim": 19, "mass": False}),
    ("edin", {"hidden": (17, 9, 3), "activation": "silu", "head": (5, 4, 3), "category_dim": 33}),
    ("din", {"activation": "relu", "item_dim": 1, "category_dim": 1}),
]


@pytest.mark.parametrize(("name", "changes"), SERVED)
def test_serving_gives_the_logits_of_the_model(name, changes, either_product):
    model, builder = build(name, changes)
    for user, count in (0, 1), (1, 17), (2, 83), (-1, 3):
        items = np.random.default_rng(count).integers(-1, len(LOG.items), count, np.int32)
        np.testing.assert_allclose(*served_and_exact(model, builder, user, items), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("scale", "outlier"), [(1, 1), (1e-3, 1), (10, 1), (1, 1e4), (1, np.nan)])
def test_serving_a_long_history_keeps_the_digits_of_float32(scale, outlier, either_product, monkeypatch):
    """One candidate's embedding may be far out of scale, which must not cost the others anything."""
    monkeypatch.setattr("fastrec_kernels.serving.cpu_scores.task_count", lambda nanoseconds: 3)
    log, options = log_of(random_events(900, users=1, items=600)), DinOptions()
    tables = Tables.fit(log, options)
    model, builder = DINMP(*tables.sizes, options).eval(), BatchBuilder(log, options, tables)
    unseen = np.setdiff1d(np.arange(len(log.items)), log.aggregate([0], START + 30 * DAY).item)[0]
    with torch.no_grad():
        for weight in model.item.weight, model.category.weight:
            weight *= 10 * scale
        for linear in model.attention.mlp[::2]:  # so that the scores differ by several units
            linear.weight *= 4
        model.item.weight[unseen + 1] *= outlier
    items = np.array([*np.delete(np.arange(100), unseen)[:70], unseen], np.int32)
    served, exact = served_and_exact(model, builder, 0, items)
    np.testing.assert_allclose(
        served[:-1], exact[:-1], atol=(5e-5 if scale > 1 else 2e-6) * abs(exact[:-1]).max(), rtol=0
    )
    assert np.isnan(served[-1]) == np.isnan(outlier)


def test_serving_reads_no_memory_that_it_has_freed():
    """Its kernels pass addresses, which keep no array alive. With this setting glibc spoils what is freed."""
    script = """
from tests.fastrec.models.test_din import build, np, served_and_exact
model, builder = build("dinmp", {})
np.testing.assert_allclose(*served_and_exact(model, builder, 0, np.arange(9, dtype=np.int32)), rtol=1e-4, atol=1e-4)
"""
    run_python(script, GLIBC_TUNABLES="glibc.malloc.perturb=1:glibc.malloc.tcache_count=0")


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.train(),
        lambda model: model.double(),
        lambda model: model.mlp.insert(2, torch.nn.Identity()),
        lambda model: model.mlp.__setitem__(1, torch.nn.GELU()),
        lambda model: setattr(model, "item", torch.nn.Embedding(99, SMALL["item_dim"])),
    ],
)
def test_serving_leaves_a_changed_model_to_itself(change):
    model, builder = build("dinmp", {})
    change(model)
    assert served_and_exact(model, builder, 0, np.arange(3, dtype=np.int32))[0] is None


def test_an_empty_batch():
    model, builder = build("dinmp", {})
    assert model(builder.from_rows(np.arange(0))).shape == (0, 1)


def test_a_key_is_looked_up_once_and_only_its_row_gets_a_gradient():
    log = log_of([(user, item, time, "a") for user, item, time, _ in EVENTS] + [("late", "x", START + 99 * DAY, "a")])
    task = DinTask(log, DinOptions.of("dinmp", **SMALL))
    model, batch = task.build_model(), task.batch(np.arange(task.samples), 0)
    assert len(batch.item_rows) - 2 * task.samples <= 12 < len(batch.key_index)
    task.loss(model, batch).backward()
    assert model.item.weight.grad.coalesce().indices()[0].tolist() == batch.item_rows.unique().tolist()


def test_tables_hold_the_given_rows_only_and_survive_a_save(tmp_path):
    early = [("u", f"i{number}", START + number, category) for number, category in enumerate("bbbcca")]
    log = log_of(early + [("u", "new", START + DAY + number, "z") for number in range(9)], features={"f": [1] * 15})
    Tables.fit(log, DinOptions(category_groups=2), np.arange(6)).save(tmp_path)
    tables = Tables.open(tmp_path)
    assert tables.sizes == (7, 4, [2])
    assert tables.categories.ids.to_pylist() == ["a", "b", "c"]
    assert tables.group.tolist() == [2, 2, 0, 1]
    (tmp_path / "tables.arrow").write_bytes(b"ARROW1")
    with pytest.raises(ValueError, match="damaged"):
        Tables.open(tmp_path)


def test_presets_and_keywords():
    paper = DINMP(10, 3, options="paper")
    assert (paper.match, paper.options.mass, paper.options.windows) == (None, False, "nested")
    assert paper.attention.partitions == 24
    assert DINMP(10, options="paper", match=True).match is not None
    assert (DIN(10).options.last, EDIN(10).options.last, DIN(10, key="category").options.last) == (50, 0, 0)
    with pytest.raises(ValueError, match="made for edin"):
        EDIN(10, options=paper.options)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("din", {"form": "time"}, "edin and dinmp only"),
        ("edin", {"time_edges": "1d"}, "dinmp only"),
        ("dinmp", {"time_edges": "2d,1d"}, "must rise"),
        ("dinmp", {"time_edges": "0s"}, "must rise"),
        ("dinmp", {"time_edges": "7"}, "not a time edge"),
        ("dinmp", {"time_edges": "1M"}, "not a time edge"),
        ("dinmp", {"category_groups": 250}, "at most 255"),
        ("dinmp", {"category_groups": [["a"], ["a"]]}, "two groups"),
        ("dinmp", {"category_groups": {"a": "dairy"}}, "lists of categories"),
        ("dinmp", {"last": 5, "key": "category"}, "only one"),
        ("dinmp", {"hidden": (0,)}, "from 1 to 16,384, not 0"),
        ("dinmp", {"item_dim": 10**20}, "from 1 to 16,384"),
        ("dinmp", {"last": -1}, "at least 0"),
        ("dinmp", {"preset": "best"}, "unknown preset"),
        ("dinmp", {"window": "nested"}, "unknown option"),
    ],
)
def test_bad_options_are_named(name, changes, message):
    with pytest.raises(ValueError, match=message):
        DinOptions.of(name, **changes)


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.lists(st.integers(1, 10**5), max_size=4), st.sampled_from([1, 10**6, 60 * 10**6, DAY]))
def test_edges_read_back_as_printed(numbers, unit):
    edges = tuple(number * unit for number in numbers)
    assert parse_edges(format_edges(edges)) == edges


@pytest.mark.gpu
@pytest.mark.parametrize("name", MODELS)
def test_a_gpu_step_matches_the_cpu_and_never_synchronises(name):
    task = DinTask(LOG, DinOptions.of(name))
    model, batch = task.build_model(), task.batch(np.arange(task.samples), 0)
    expected = task.loss(model, batch).item()
    step = Stepper(model, task.loss, 1e-3, Runtime.start("cuda", "bf16"))
    assert step(to_device(batch, "cuda")).item() == pytest.approx(expected, abs=5e-3)
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = step(to_device(batch, "cuda"))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()
