"""DINMP: its training step, and serving one user."""

from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from fastrec.benchmarks.baselines.dinmp import PaddedBatch, PaddedBatches, PaddedDINMP
from fastrec.benchmarks.baselines.target import FoldedPartitionedAttention, PaddedPartitionedAttention
from fastrec.benchmarks.case import Case, Contender, Setup, Workload
from fastrec.benchmarks.cases.target import scorer_operations
from fastrec.benchmarks.contenders import backend_of, compiled
from fastrec.benchmarks.journey import LONGEST_HISTORY, journey_folder, read_journey
from fastrec.benchmarks.results import COMPILED, FASTREC, REFERENCE, STANDARD, TUNED, Target
from fastrec.benchmarks.steps import Steps, draw_jobs, runtime_of
from fastrec.data.events import EventLog, synthetic_log
from fastrec.models.din import DINMP, Batch, BatchBuilder, DinOptions, Tables
from fastrec.training.din import DinTask, Recommender
from fastrec.training.transfer import to_device

ATTENTIONS = {STANDARD: PaddedPartitionedAttention, TUNED: FoldedPartitionedAttention}
CATEGORIES = 300
LIKE_JOURNEY = {"users": 2469, "items": 68_509, "history": 595}


def _model(tables: Tables, options: DinOptions) -> DINMP:
    model = DINMP(*tables.sizes, options, sparse=True)
    for table in model.context.parameters(recurse=False):  # they start at zero, which would hide a wrong bucket
        nn.init.normal_(table, std=0.05)
    return model


def _operations(model: DINMP, keys: float, samples: int, candidates: int) -> float:
    head = sum(2 * part.weight.numel() for part in model.mlp if isinstance(part, nn.Linear))
    return candidates * (scorer_operations(keys, model.options.dim, model.options.hidden) + samples * head)


def _loss(logits: Tensor, batch: object) -> Tensor:
    """The first candidate is the positive."""
    labels = torch.zeros_like(logits, dtype=torch.float32)
    labels[:, :1].fill_(1)
    return binary_cross_entropy_with_logits(logits.float(), labels)


def _log(setup: Setup, data: str, users: int, items: int, history: int) -> EventLog:
    if data not in ("journey", "synthetic"):
        raise ValueError(f"data must be journey or synthetic, not {data!r}")
    if data == "journey" and (users, items, history) != tuple(LIKE_JOURNEY.values()):
        raise ValueError("Complete Journey has its own users, items and history: add --shape data=synthetic")
    return read_journey() if data == "journey" else synthetic_log(users, items, CATEGORIES, history, seed=setup.seed)


def dinmp_step(setup: Setup, *, batch: int, data: str, hidden: Sequence[int], **sizes: int) -> Workload:
    log = _log(setup, data, **sizes)
    task, samples = DinTask(log, DinOptions.of("dinmp", hidden=hidden)), log.samples
    model, pad = _model(task.tables, task.options), PaddedBatches(log, task.options, task.tables)
    # A synthetic log has a few far longer histories than the real one, and padding to them would flatter fastrec.
    longest = LONGEST_HISTORY * sizes["history"] / LIKE_JOURNEY["history"] if data == "synthetic" else np.inf
    usable = task.rows[np.diff(log.offsets)[samples.user[task.rows]] <= longest]

    def packed(rows: np.ndarray) -> Batch:
        return task.builder.from_rows(rows, log.negatives(rows, task.rows, setup.seed))

    def padded(rows: np.ndarray) -> PaddedBatch:
        donors = np.stack([rows, log.negatives(rows, task.rows, setup.seed)], 1)
        return pad(samples.user[rows], samples.time[rows], samples.item[donors], samples.category[donors])

    steps = Steps(setup, [usable[job] for job in draw_jobs(len(usable), batch, setup.seed)], _loss)
    contenders = [steps.fastrec(model, packed)]
    for role, attention in ATTENTIONS.items():
        contenders += steps.baseline(role, PaddedDINMP(model, attention), padded, PaddedBatch.histories)
    contenders.append(steps.fastrec(model, packed, REFERENCE))
    lengths = [log.aggregate(samples.user[rows], samples.time[rows]).lengths for rows in steps.jobs]
    keys, widest = fmean(each.sum() for each in lengths), fmean(each.max() for each in lengths)
    source = "Complete Journey" if data == "journey" else "A synthetic log"
    note = (
        f"{source}: {keys / batch:,.0f} keys a sample, which the baselines pad to the batch's longest, {widest:,.0f}."
    )
    return Workload(contenders, batch, "samples", 3 * _operations(model, keys, batch, 2), note=note)


def _moment_with(log: EventLog, keys: int) -> tuple[int, int]:
    """The most active user, and the first time at which that user has this many keys, or else has the most."""
    user = int(np.diff(log.offsets).argmax())
    events = slice(*log.offsets[user : user + 2])
    first_touches = log.time[events][log.index()[1][events] == 1]
    return user, int(first_touches[:keys][-1]) + 1


def dinmp_serving(setup: Setup, *, keys: int, candidates: int, items: int, hidden: Sequence[int]) -> Workload:
    log = synthetic_log(100, items, CATEGORIES, keys, seed=setup.seed)
    options, runtime = DinOptions.of("dinmp", hidden=hidden), runtime_of(setup)
    tables = Tables.fit(log, options)
    model, pad = _model(tables, options), PaddedBatches(log, options, tables)
    user, time = _moment_with(log, keys)
    user_id = log.users.decode([user])[0]
    item_ids = list(log.items.decode(np.random.default_rng(setup.seed).choice(log.item, candidates)))

    def contender(name: str, role: str, score: Callable[[], np.ndarray]) -> Contender:
        def run() -> np.ndarray:
            with backend_of(role):
                return score()

        # Logits, since an untrained model's probabilities are all close to a half.
        return Contender(name, role, run, lambda: {"logits": torch.from_numpy(run()).logit()})

    def padded(forward: Any) -> Callable[[], np.ndarray]:
        def score() -> np.ndarray:
            item = log.items.encode(item_ids)
            batch = pad(log.users.encode([user_id]), np.array([time]), item[None], log.category_of(item, time)[None])
            with torch.no_grad(), runtime.autocast():
                return forward(to_device(batch, setup.device))[0].float().sigmoid().cpu().numpy()

        return score

    contenders = []
    for role, attention in ATTENTIONS.items():
        baseline = PaddedDINMP(model, attention).to(setup.device).eval()
        contenders.append(contender(role, role, padded(baseline)))
        contenders.append(contender(role + COMPILED, role, padded(compiled(baseline, setup))))
    recommender = Recommender(model, BatchBuilder(log, options, tables), runtime)
    ours = [contender(role, role, lambda: recommender.score(user_id, item_ids, time)) for role in (FASTREC, REFERENCE)]
    found = int(log.aggregate([user], [time]).lengths[0])
    note = f"From ids and the log to probabilities, over {found:,} keys."
    return Workload(
        [ours[0], *contenders, ours[1]], candidates, "candidates", _operations(model, found, 1, candidates), note=note
    )


def cases(gpu: bool) -> list[Case]:
    hidden, data = DinOptions().hidden, "journey" if journey_folder() else "synthetic"
    compiles = (STANDARD,) if gpu else (STANDARD, TUNED)
    step = Case(
        "dinmp-step",
        "DINMP training step",
        dinmp_step,
        {"batch": 4096 if gpu else 256, "hidden": hidden, "data": data, **LIKE_JOURNEY},
        {"batch": 6, "hidden": (16, 8), "data": "synthetic", "users": 20, "items": 400, "history": 20},
        (Target("speed", 5 if gpu else 10),),
        default=True,
        compiles=compiles,
    )
    serving = Case(
        "dinmp-serve",
        "DINMP, scoring one user's candidates",
        dinmp_serving,
        {"keys": 1000, "candidates": 200, "items": LIKE_JOURNEY["items"], "hidden": hidden},
        {"keys": 20, "candidates": 7, "items": 400, "hidden": (16, 8)},
        () if gpu else (Target("speed", 10),),
        default=not gpu,
        compiles=compiles,
    )
    return [step, serving]
