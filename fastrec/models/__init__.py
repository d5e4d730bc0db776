"""The published models, built from `fastrec.nn`."""

from fastrec.models.din import DIN, DINMP, EDIN
from fastrec.models.naml import NAML

__all__ = ["DIN", "DINMP", "EDIN", "NAML"]
