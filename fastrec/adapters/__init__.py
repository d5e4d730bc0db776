"""Speeds up the attention layers and text encoders of other libraries, in place."""

from fastrec.adapters.accelerator import accelerate, register, restore
from fastrec.adapters.adapter import Unsupported
from fastrec.adapters.report import Report

__all__ = ["Report", "Unsupported", "accelerate", "register", "restore"]
