"""The trainer and run folder that every model shares, and each model family's train, evaluate and predict."""

from fastrec.training.run import Run
from fastrec.training.runtime import Runtime
from fastrec.training.schedule import Settings
from fastrec.training.step import Stepper
from fastrec.training.task import Task
from fastrec.training.trainer import train

__all__ = ["Run", "Runtime", "Settings", "Stepper", "Task", "train"]
