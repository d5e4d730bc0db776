"""DIN, EDIN and DINMP, with the batches that they read."""

from fastrec.models.din.batch import Batch, BatchBuilder, Candidates
from fastrec.models.din.networks import DIN, DINMP, EDIN, MODELS
from fastrec.models.din.options import DinOptions
from fastrec.models.din.tables import Tables

__all__ = ["DIN", "DINMP", "EDIN", "MODELS", "Batch", "BatchBuilder", "Candidates", "DinOptions", "Tables"]
