"""NAML's training step, on synthetic clicks with MIND's statistics."""

from functools import partial
from statistics import fmean
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from fastrec.benchmarks.baselines.naml import PaddedBatches, PaddedNAML
from fastrec.benchmarks.case import Case, Setup, Workload
from fastrec.benchmarks.results import REFERENCE, STANDARD, TUNED, Target
from fastrec.benchmarks.steps import Steps, draw_jobs
from fastrec.data.mind import Clicks, synthetic_mind
from fastrec.data.mind.batches import ClickBatch
from fastrec.models.naml import NAML

SIZES = {"title": 30, "body": 50, "history": 50, "articles": 50_000, "words": 40_000}
LAYERS = {"dim": 300, "filters": 400, "window": 3, "hidden": 200, "dropout": 0.2}
TINY = {"batch": 4, "title": 8, "body": 9, "history": 6, "articles": 90, "words": 80}
TINY_LAYERS = {"dim": 20, "filters": 24, "hidden": 16}
NOTES = {
    False: "fastrec draws dropout for each distinct article and word, and Adam updates only the batch's words.",
    True: "fastrec draws dropout for each position of each slot, and Adam updates every word, as the baseline does.",
}


def _loss(scores: Tensor, batch: object) -> Tensor:
    return cross_entropy(scores, scores.new_zeros(len(scores), dtype=torch.int64))


def _operations(batch: ClickBatch, per_position: bool, dim: int, filters: int, window: int, hidden: int) -> float:
    articles = batch.articles
    tokens = len(articles.title.rows) + len(articles.body.rows)
    convolved = tokens if per_position else len(articles.words)
    pooled = tokens + len(articles.views.rows) + len(batch.history.rows)
    return 3 * 2 * filters * (convolved * dim * window + pooled * hidden)


def naml_step(
    setup: Setup,
    *,
    batch: int,
    title: int,
    body: int,
    history: int,
    articles: int,
    words: int,
    dropout: float,
    per_position: bool,
    **layers: Any,
) -> Workload:
    lengths = {"title_length": title, "body_length": body, "history_length": history}
    lexicon, train, _ = synthetic_mind(articles=articles, words=words, seed=setup.seed, **lengths)
    counts = lexicon.vocab_size, 1 + len(lexicon.categories), 1 + len(lexicon.subcategories)
    model, clicks = NAML(*counts, **layers, dropout=dropout, per_position_dropout=per_position), Clicks(train)
    packed = partial(clicks.batch, seed=setup.seed, deduplicate=not per_position)
    baseline, padded = PaddedNAML(model), PaddedBatches(clicks, title, body, history, setup.seed)

    steps = Steps(setup, draw_jobs(len(clicks), batch, setup.seed), _loss)
    contenders = [steps.fastrec(model, packed), *steps.baseline(STANDARD, baseline, padded)]
    if not per_position:
        distinct = partial(padded, distinct=True)
        contenders += steps.baseline(TUNED, baseline, distinct, lambda batch: [(column, 0) for column in batch[:4]])
    contenders.append(steps.fastrec(model, packed, REFERENCE))
    operations = fmean(_operations(packed(job), per_position, **layers) for job in steps.jobs)
    return Workload(contenders, batch, "samples", operations, note=NOTES[per_position])


def cases(gpu: bool) -> list[Case]:
    targets = (Target("speed", 5),) if gpu else (Target("speed", 10), Target("speed", 4, TUNED), Target("memory", 0.2))
    shape = {"batch": 512 if gpu else 32, **SIZES, **LAYERS}
    case = partial(Case, build=naml_step, tiny=TINY | TINY_LAYERS, graph="naml")
    return [
        case(
            "naml-step",
            "NAML training step",
            shape=shape | {"per_position": False},
            targets=targets,
            default=True,
            compiles=(STANDARD,) if gpu else (STANDARD, TUNED),
        ),
        case(
            "naml-per-position",
            "NAML training step, dropout per position",
            shape=shape | {"per_position": True},
            compiles=(STANDARD,),
        ),
    ]
