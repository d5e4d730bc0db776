"""The optimiser's update of embedding tables."""
