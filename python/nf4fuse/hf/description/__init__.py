"""Reads a model of a fused family as ops."""
