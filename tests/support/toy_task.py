"""A small regression with a sparse table and dropout, for testing the trainer. As a script it is one rank."""

import json
import os
import signal
import sys

import numpy as np
import torch
from torch import nn

from fastrec.cli import main
from fastrec.training import Runtime, Settings, train
from fastrec.training.step import Parts


class ToyModel(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.table = nn.Embedding(40, 6, sparse=True)
        self.head = nn.Sequential(nn.Dropout(dropout), nn.Linear(6, 1))

    def forward(self, ids):
        return self.head(self.table(ids).sum(1)).squeeze(1)


class ToyTask:
    name = "toy"
    monitor = None

    def __init__(self, dropout=0.0, die_at_batch=None, in_parts=False):
        rng = np.random.default_rng(0)
        self.samples, self.config = 33, {"dropout": dropout}
        self.ids = torch.from_numpy(rng.integers(0, 30, (self.samples, 3)))
        self.targets = self.ids.float().mean(1) / 10
        self.seen, self.die_at_batch, self.in_parts = [], die_at_batch, in_parts

    def build_model(self):
        return ToyModel(self.config["dropout"])

    def write_assets(self, folder):
        (folder / "asset.txt").write_text("fitted")

    def batch(self, samples, seed):
        self.seen.append(samples.tolist())
        if len(self.seen) == self.die_at_batch:
            self.die()

        def build(part):
            return self.ids[part], self.targets[part] + (seed % 7) / 100

        if self.in_parts:  # their number depends on the samples, so it differs between ranks
            return Parts(build, np.array_split(samples, min(len(samples), 1 + samples[0] % 3)))
        return build(samples)

    def die(self):
        raise KeyboardInterrupt

    def loss(self, model, batch):
        return nn.functional.mse_loss(model(batch[0]), batch[1])

    def validate(self, model, runtime):
        outputs = runtime.infer(model, lambda numbers: self.ids[numbers], self.samples, 5, "Validating")
        return {"error": float(np.abs(outputs - self.targets.numpy()).mean()), "count": len(outputs)}


if __name__ == "__main__":
    runtime = Runtime.start("cpu")
    for job in json.loads(sys.argv[1]):
        die_at_batch = job.get("die_at_batch") if runtime.rank == 1 else None
        task = ToyTask(dropout=job["dropout"], die_at_batch=die_at_batch, in_parts=job.get("in_parts", False))
        task.die = lambda: os.kill(os.getpid(), signal.SIGKILL)
        train(task, job["out"], Settings(**job["settings"]), runtime, resume=True)
    if command := sys.argv[2:]:  # in the same processes, because starting them takes most of a test's time
        main(command)
