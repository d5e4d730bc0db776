"""The trainer and run folder that every model shares, and each model family's train, evaluate and predict."""

from fastrec.training.run import Run
from fastrec.training.runtime import Runtime
from fastrec.training.step import Stepper
from fastrec.training.trainer import Settings, Task, train

__all__ = ["Run", "Runtime", "Settings", "Stepper", "Task", "train"]
