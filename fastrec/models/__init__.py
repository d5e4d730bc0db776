"""The published models, built from `fastrec.nn`."""

from fastrec.models.naml import NAML

__all__ = ["NAML"]
