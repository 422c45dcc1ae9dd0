"""Scores and continues any number of prompts, with any causal model from transformers."""

from .api import generate, score

__all__ = ["generate", "score"]
