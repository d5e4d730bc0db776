"""Kernels behind fastrec: tensors and arrays in, tensors and arrays out."""
