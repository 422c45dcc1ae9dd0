"""Tensor parallelism: which part of each layer a rank holds."""
