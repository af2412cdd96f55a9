"""Tensors to words, and sums of words back to tensors."""
