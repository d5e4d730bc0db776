"""Dropout by itself. PyTorch draws its mask on one CPU thread, which would be a tenth of a NAML step."""
