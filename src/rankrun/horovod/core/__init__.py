"""Matching operations by name, and carrying them out. It knows tensors only as PyTorch's."""
