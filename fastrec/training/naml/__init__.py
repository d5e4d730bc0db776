"""Training, evaluating and serving NAML."""

from fastrec.training.naml.commands import evaluate, predict, train_naml
from fastrec.training.naml.recommender import Recommender
from fastrec.training.naml.task import NamlOptions, NamlTask

__all__ = ["NamlOptions", "NamlTask", "Recommender", "evaluate", "predict", "train_naml"]
