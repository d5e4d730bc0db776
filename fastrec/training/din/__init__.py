"""Training, evaluating and serving DIN, EDIN and DINMP."""

from fastrec.training.din.commands import DEFAULT_SETTINGS, evaluate, predict, train_din
from fastrec.training.din.recommender import Recommender
from fastrec.training.din.task import DinTask

__all__ = ["DEFAULT_SETTINGS", "DinTask", "Recommender", "evaluate", "predict", "train_din"]
