"""Processes that work together over torch.distributed: replicas, and the ranks of one model."""
