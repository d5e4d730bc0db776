"""Target attention: an MLP over [q, k, q − k, q ⊙ k] scores each key for each candidate."""
