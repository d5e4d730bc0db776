"""Runs of equal rows at either end of a sequence, as padding makes them, kept once each."""
