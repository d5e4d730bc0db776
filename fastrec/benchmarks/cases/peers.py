"""Other libraries' layers and models, with and without `accelerate`. A library that is not installed has no cases."""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from fastrec.benchmarks.case import Case, Contender, Outputs, Setup, Workload
from fastrec.benchmarks.contenders import evaluating, layer_contenders
from fastrec.benchmarks.inputs import REAL_FILL, REAL_SKEW, draw_mask, draw_tokens
from fastrec.benchmarks.peers import LIBRARIES, accelerated, is_installed
from fastrec.benchmarks.peers.din import attention_inputs, attention_layer, click_batch, din
from fastrec.benchmarks.peers.naml import Naml
from fastrec.benchmarks.results import FASTREC, REFERENCE, STANDARD, Target

CATEGORIES = 300
WARM_UPS = 4  # the baselines' first calls are several times slower, while the heap grows
# Length, fill and skew: MIND's titles and abstracts, cut where yusanshi's NAML cuts them.
TEXTS = {"title": (20, 0.58, 0.3), "abstract": (50, 0.64, 0.8)}


def _enlarge_weights(model: nn.Module) -> None:
    """The libraries start some so near zero that any output would compare equal."""
    for module in model.modules():
        if isinstance(module, nn.Linear | nn.Embedding):
            module.reset_parameters()


def _require_plain_fp32(setup: Setup) -> None:
    if setup.dtype != torch.float32:
        raise ValueError("the libraries' trainers run in fp32: pass --dtype fp32")


def peer_layer(setup: Setup, *, library: str, training: bool, dim: int, **lengths: Any) -> Workload:
    mask = draw_mask(setup, **lengths)
    with setup.device:
        stock = attention_layer(library, dim, mask.shape[1])
    _enlarge_weights(stock)
    inputs = attention_inputs(library, setup.randn(len(mask), dim), setup.randn(*mask.shape, dim), mask)
    shape = (len(mask), 1, dim) if library in ("deepctr", "recbole") else (len(mask), dim)
    layer = accelerated(copy.deepcopy(stock))
    contenders = layer_contenders(setup, layer, {STANDARD: stock}, inputs, shape, training=training)
    # On the reference backend an accelerated layer runs its own code, which is the baseline.
    contenders = [replace(each, warm_ups=WARM_UPS) for each in contenders if each.role != REFERENCE]
    return Workload(contenders, len(mask), "samples")


def _model_contender(
    role: str, model: nn.Module, run: Callable[[], object], predict: Callable[[], Tensor]
) -> Contender:
    def outputs() -> Outputs:
        with evaluating(model), torch.no_grad():
            return {"output": predict()}

    if role == FASTREC:
        accelerated(model)
    return Contender(role, role, run, outputs, warm_ups=WARM_UPS)


def peer_step(setup: Setup, *, library: str, dim: int, items: int, **lengths: Any) -> Workload:
    _require_plain_fp32(setup)
    history = draw_tokens(draw_mask(setup, **lengths), items)
    batch = click_batch(history[:, 0].roll(1), history, CATEGORIES)
    contenders = []
    for role in FASTREC, STANDARD:
        torch.manual_seed(setup.seed)
        host = din(library, batch, {"item": items, "category": CATEGORIES}, dim)
        _enlarge_weights(host.model)
        contenders.append(_model_contender(role, host.model, host.step, host.predict))
    return Workload(contenders, len(history), "samples", note="Forward, backward and Adam, on the whole model.")


def _articles(setup: Setup, count: int, words: int) -> dict[str, Tensor]:
    texts = {name: draw_tokens(draw_mask(setup, count, *lengths), words) for name, lengths in TEXTS.items()}
    labels = torch.randint(1, CATEGORIES, (2, count), device=setup.device)
    return texts | {"category": labels[0], "subcategory": labels[1]}


def _namls(setup: Setup, words: int, dim: int, hidden: int) -> dict[str, Naml]:
    _require_plain_fp32(setup)
    stock = Naml(words, CATEGORIES, dim, hidden).to(setup.device)
    return {FASTREC: copy.deepcopy(stock), STANDARD: stock}


def naml_step(setup: Setup, *, batch: int, history: int, words: int, dim: int, hidden: int) -> Workload:
    present = torch.cat([draw_mask(setup, batch, 3, 1, 0), draw_mask(setup, batch, history, 0.5, REAL_SKEW).flip(1)], 1)
    columns = {
        name: column.view(*present.shape, -1).mul(present[:, :, None]).squeeze(2)
        for name, column in _articles(setup, present.numel(), words).items()
    }
    slots = [{name: column[:, i].contiguous() for name, column in columns.items()} for i in range(3 + history)]
    clicked = torch.zeros(batch, dtype=torch.int64, device=setup.device)

    def contender(role: str, model: Naml) -> Contender:
        optimizer = torch.optim.Adam(model.parameters(), 1e-4)

        def step() -> None:
            loss = nn.functional.cross_entropy(model(slots[:3], slots[3:]), clicked)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

        found = _model_contender(role, model, step, lambda: model(slots[:3], slots[-2:]))
        return replace(found, warm_ups=1, traced=False)  # a step takes seconds

    contenders = [contender(*each) for each in _namls(setup, words, dim, hidden).items()]
    return Workload(contenders, batch, "samples", note="Forward, backward and Adam, with dropout at every position.")


def naml_encoding(setup: Setup, *, batch: int, words: int, dim: int, hidden: int) -> Workload:
    articles = _articles(setup, batch, words)

    def contender(role: str, model: Naml) -> Contender:
        encode = torch.no_grad()(lambda: model.encode(articles))
        return _model_contender(role, model.eval(), encode, encode)

    contenders = [contender(*each) for each in _namls(setup, words, dim, hidden).items()]
    return Workload(contenders, batch, "articles", note="No article occurs twice.")


def _library_cases(library: str) -> list[tuple[Case, float]]:
    name, real = LIBRARIES[library][1], {"library": library, "fill": REAL_FILL, "skew": REAL_SKEW}
    tiny = {"batch": 5, "length": 12, "dim": 8, "items": 50}

    def layer(training: bool, batch: int, length: int) -> Case:
        return Case(
            f"accelerate-{library}-{'train' if training else 'infer'}",
            f"{name}'s target attention, {'training' if training else 'inference'}",
            peer_layer,
            real | {"batch": batch, "length": length, "dim": 64, "training": training},
            tiny,
            compiles=(STANDARD,),
        )

    def step(length: int) -> Case:
        shape = real | {"batch": 512, "length": length, "dim": 16, "items": 68_509}
        title = f"{name}'s DIN, a training step with {length} events"
        return Case(f"accelerate-{library}-step-{length}", title, peer_step, shape, tiny)

    if library == "recbole":
        return [(layer(True, 1024, 50), 3)]
    return [(layer(True, 256, 1000), 3), (layer(False, 256, 1000), 5), (step(50), 1.8), (step(500), 3)]


def cases(gpu: bool) -> list[Case]:
    found = [each for library in LIBRARIES if is_installed(library) for each in _library_cases(library)]
    sizes, tiny = {"words": 70_976, "dim": 300, "hidden": 200}, {"batch": 4, "history": 3, "words": 50, "dim": 16}
    for name, title, build, shape, speed in (
        ("step", "a training step", naml_step, {"batch": 128, "history": 50}, 1.5),
        ("encode", "encoding articles for evaluation", naml_encoding, {"batch": 2048}, 5),
    ):
        title = f"A NAML of yusanshi's design, {title}"
        found.append((Case(f"accelerate-naml-{name}", title, build, shape | sizes, tiny), speed))  # type: ignore[arg-type]
    return [case if gpu else replace(case, targets=(Target("speed", speed),)) for case, speed in found]
