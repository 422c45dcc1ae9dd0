"""Scores and continues any number of prompts, with any causal model from transformers."""

from .api import Completion, generate, score
from .scores import Score

__all__ = ["Completion", "Score", "generate", "score"]
