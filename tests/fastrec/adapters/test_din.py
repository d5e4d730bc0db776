"""Target attention, on the libraries' real classes."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

from fastrec import accelerate
from fastrec.adapters import padding
from fastrec.benchmarks.peers import LIBRARIES, load
from fastrec.benchmarks.peers.din import attention_inputs, attention_layer, click_batch, din
from fastrec.nn.functional import target_scores
from tests.support.hosts import (
    accelerated_twin,
    assert_near,
    assert_same_results,
    observe,
    peer,
    ran_kernels,
    redrawn,
    right_padded,
)

DIM, LENGTH = 6, 9
SIZES = {"item": 40, "category": 7}
EVERY_LIBRARY = [peer(library) for library in LIBRARIES]
SMALL = [4 * DIM, 10, 5]
OPTIONS = {
    "deepctr": [
        {"weight_normalization": True},
        {"return_score": True},
        {"return_score": True, "weight_normalization": True, "att_activation": "sigmoid"},
        {"att_activation": "prelu", "weight_normalization": True},
        {"att_activation": "relu", "att_hidden_units": (8, 7, 5)},
        {"att_activation": "linear"},
    ],
    "fuxictr": [
        {"use_softmax": True},
        {"batch_norm": True},
        {"batch_norm": True, "hidden_activations": "ReLU"},
        {"hidden_activations": "PReLU", "attention_units": [8, 4], "output_activation": "Sigmoid"},
        {"hidden_activations": "Tanh", "use_softmax": True},
        {"hidden_activations": "SiLU"},
    ],
    "rechub": [
        {"use_softmax": True, "dims": [12, 5]},
        {"activation": "leakyrelu"},
        {"activation": "sigmoid"},
        {"dims": []},
    ],
    "recbole": [
        {"softmax_stag": True, "att_hidden_size": SMALL},
        {"return_seq_weight": True, "softmax_stag": True, "att_hidden_size": SMALL, "activation": "relu"},
        {"return_seq_weight": True, "att_hidden_size": SMALL, "activation": "dice"},
    ],
}


def host(library, **options):
    return redrawn(attention_layer(library, DIM, LENGTH, **options))


def inputs(library, lengths=(9, 0, 4, 1, 7)):
    query, keys = torch.randn(len(lengths), DIM), torch.randn(len(lengths), LENGTH, DIM)
    return list(attention_inputs(library, query, keys, right_padded(*lengths)).values())


@pytest.mark.parametrize(
    ("library", "options"), [peer(library, each) for library in OPTIONS for each in ({}, *OPTIONS[library])]
)
def test_outputs_gradients_and_running_statistics_are_the_hosts(library, options):
    arguments = inputs(library, (9, 2, 4)) if options.get("softmax_stag") else inputs(library)
    assert_same_results(host(library, **options), *arguments)


@pytest.mark.gpu
@pytest.mark.parametrize("library", EVERY_LIBRARY)
def test_on_a_gpu(library):
    with torch.device("cuda"):
        stock, arguments = host(library), inputs(library)
    assert_same_results(stock, *arguments)


@pytest.mark.parametrize(
    ("library", "options"),
    [
        peer("deepctr", {}),
        peer("deepctr", {"weight_normalization": True}),
        peer("fuxictr", {"batch_norm": True, "hidden_activations": "Tanh", "attention_units": [8, 4]}),
        peer("rechub", {}),
        peer("rechub", {"use_softmax": True, "dims": [12, 5]}),
    ],
)
def test_equal_padded_keys_are_scored_once_and_counted_in_full(library, options, monkeypatch):
    scored = []

    def scores(query, rows, mlp):
        scored.append(rows.size)
        return target_scores(query, rows, mlp)

    monkeypatch.setattr(padding, "LEAST_ROWS", 1)
    monkeypatch.setattr(padding, "target_scores", scores)
    stock, mask = host(library, **options), right_padded(9, 0, 4, 1, 7, 2, 3)
    keys = torch.randn(len(mask), LENGTH, DIM).where(mask[:, :, None], torch.randn(DIM))
    keys[4, :5] = keys[4, 0]  # a valid run at the start, longer than the padding
    keys[5, 1] = keys[5, 2]  # a valid key that equals the padding
    keys[6, 5] += 1  # padding that is not all alike
    arguments = attention_inputs(library, torch.randn(len(mask), DIM), keys, mask)
    assert_same_results(stock, *arguments.values())
    assert scored[0] == 9 + 1 + 5 + 2 + 5 + (2 if library == "rechub" else 3) + 7


@pytest.mark.parametrize("library", [peer("recbole")])
def test_recbole_keeps_its_nan_for_an_empty_history(library):
    stock, arguments = host(library, softmax_stag=True, att_hidden_size=SMALL), inputs(library)
    expected = stock(*arguments)
    assert expected[1].isnan().all()
    torch.testing.assert_close(accelerated_twin(stock)(*arguments), expected, equal_nan=True)


@pytest.mark.parametrize("library", [peer("deepctr")])
def test_deepctr_takes_a_mask_with_holes(library):
    query, keys, _ = inputs(library)
    assert_same_results(host(library, supports_masking=True), query, keys, None, torch.rand(5, LENGTH) < 0.5)


@pytest.mark.parametrize("library", [peer("fuxictr")])
def test_fuxictr_takes_every_kind_of_mask(library):
    stock, (query, keys, mask) = host(library), inputs(library)
    fast = accelerated_twin(stock)
    for other, fused in (mask.flip(1).float(), True), (None, True), (3 * mask, False), (mask[2:3], False):
        fast.load_state_dict(stock.state_dict())
        assert_same_results(stock, query, keys, other, fast=fast, fused=fused)


@pytest.mark.parametrize(
    ("library", "options", "reason"),
    [
        peer("fuxictr", {"dropout_rate": 0.1}, "dropout"),
        peer("fuxictr", {"hidden_activations": "GELU"}, "GELU"),
        peer("rechub", {"activation": "softmax"}, "Softmax"),
    ],
)
def test_an_option_that_fastrec_lacks_is_named(library, options, reason):
    layer = host(library, **options)
    stock_class, report = type(layer), accelerate(layer)
    assert type(layer) is stock_class
    assert not report.swapped and reason in report.kept[0].detail


@pytest.mark.parametrize("library", [peer("deepctr")])
def test_a_frozen_batch_norm_stays_frozen(library):
    stock, arguments = host(library), inputs(library)
    fast = accelerated_twin(stock)
    for layer in stock, fast:
        layer.local_att.dnn.activation_layers[0].eval()
    (output, *found), (wanted, *expected) = observe(fast, arguments), observe(stock, arguments)
    assert ran_kernels(output)
    for pair in zip(({"output": output}, *found), ({"output": wanted}, *expected), strict=True):
        assert_near(*pair)


@pytest.mark.parametrize("library", EVERY_LIBRARY)
def test_autocast_gives_the_hosts_dtype(library):
    stock, arguments = host(library), inputs(library)
    fast, exact = accelerated_twin(stock), copy.deepcopy(stock)(*arguments)
    with torch.autocast("cpu", torch.bfloat16):
        output, expected = fast(*arguments), stock(*arguments)
    output.sum().backward()
    assert output.dtype == expected.dtype and ran_kernels(output)
    assert_near({"output": output}, {"output": exact}, 2e-2)


@pytest.mark.parametrize("library", EVERY_LIBRARY)
def test_compiles_to_one_graph_of_fastrecs_operations(library):
    stock, graphs = host(library), []

    def record(graph, example_inputs):
        graphs.append(graph.code)
        return torch._dynamo.lookup_backend("aot_eager")(graph, example_inputs)

    arguments = inputs(library)
    _, *found = observe(torch.compile(accelerated_twin(stock), backend=record, fullgraph=True), arguments)
    assert len(graphs) == 1 and "ops.fastrec." in graphs[0]
    for values, expected in zip(found, observe(stock, arguments)[1:], strict=True):
        assert_near({name.removeprefix("_orig_mod."): each for name, each in values.items()}, expected)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("library", EVERY_LIBRARY)
def test_traced_and_exported_graphs_follow_new_inputs(library):
    stock = host(library).eval()
    fast, example, other = accelerated_twin(stock), tuple(inputs(library)), inputs(library, (2, 8, 0, 9, 3))
    for graph in torch.jit.trace(fast, example), torch.export.export(fast, example).module():
        assert torch.equal(graph(*other), stock(*other))


def clicks(count):
    history = torch.randint(1, SIZES["item"], (count, LENGTH)) * right_padded(*torch.randint(LENGTH + 1, (count,)))
    return click_batch(torch.randint(1, SIZES["item"], (count,)), history, SIZES["category"])


def train_both(build, train):
    """Losses, parameters and buffers after the same training. The optimiser exists before `accelerate` is called."""
    results = []
    for fast in True, False:
        torch.manual_seed(1)
        model, state = build()
        redrawn(model)
        if fast:
            report = accelerate(model)
            assert report.swapped and not report.kept, report
        before = copy.deepcopy(model.state_dict())
        losses = torch.tensor(train(model, state))
        moved = {name: each - before[name] for name, each in model.named_parameters()}
        results.append(({"losses": losses}, moved, dict(model.named_buffers())))
    for found, expected in zip(*results, strict=True):
        assert_near(found, expected, 2e-3)
    assert not all(torch.equal(each, results[1][1][name]) for name, each in results[0][1].items()), "no kernel ran"


@pytest.mark.parametrize("library", [peer("deepctr"), peer("fuxictr"), peer("rechub")])
def test_the_libraries_own_trainers_give_the_same_model(library):
    batch = clicks(48)

    def build():
        host = din(library, batch, SIZES, 4, "SGD")
        return host.model, host

    def train(model, host):
        if library != "deepctr":
            return [host.step() for _ in range(6)]
        columns = {name: column.numpy() for name, column in batch.items()}
        return model.fit(columns, columns["label"], batch_size=16, epochs=2, verbose=0).history["loss"]

    train_both(build, train)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("library", [peer("recbole")])
def test_recboles_din_trains_to_the_same_model(library, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["pytest"])  # RecBole reads its settings from the command line too
    monkeypatch.setattr(load(library, "config").Config, "compatibility_settings", lambda self: None)  # NumPy 1 only
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # it sets this, and monkeypatch then puts the old value back
    (tmp_path / "log").mkdir()
    events = [f"u{i % 6}\ti{item}\t{i}" for i, item in enumerate(np.random.default_rng(0).integers(20, size=60))]
    (tmp_path / "log/log.inter").write_text("\n".join(["user_id:token\titem_id:token\ttimestamp:float", *events]))
    settings = {"data_path": ".", "use_gpu": False, "MAX_ITEM_LIST_LENGTH": LENGTH, "mlp_hidden_size": [16, 16, 16]}
    settings["load_col"] = {"inter": ["user_id", "item_id", "timestamp"]}
    model_class = load(library, "model.sequential_recommender.din").DIN
    config = load(library, "config").Config("DIN", "log", config_dict=settings)
    dataset = load(library, "data").create_dataset(config)
    samples = dataset.build()[0].inter_feat
    samples["label"] = (torch.rand(len(samples)) < 0.5).float()

    def build():
        model = model_class(config, dataset)
        return model, torch.optim.SGD(model.parameters(), 0.05)

    def train(model, optimiser):
        losses = []
        for _ in range(6):
            optimiser.zero_grad()
            loss = model.calculate_loss(samples)
            loss.backward()
            optimiser.step()
            losses.append(loss.item())
        return losses

    train_both(build, train)


@pytest.mark.parametrize("library", [peer("deepctr")])
def test_an_edited_dice_is_noticed(library):
    class Sharper(load(library, "layers.activation").Dice):
        def forward(self, x):
            return super().forward(x * 1.00001)

    layer = host(library)
    layer.local_att.dnn.activation_layers[1].__class__ = Sharper
    assert "differs" in accelerate(nn.Sequential(layer)).kept[0].detail
