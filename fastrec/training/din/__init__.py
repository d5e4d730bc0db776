"""Training, evaluating and serving DIN, EDIN and DINMP."""

from fastrec.training.din.recommender import Recommender
from fastrec.training.din.task import DinTask

__all__ = ["DinTask", "Recommender"]
