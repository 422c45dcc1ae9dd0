"""OpenAI's routes: completions, chat completions and the list of models."""

from .routes import chat, complete, models, one_model, responses

__all__ = ["chat", "complete", "models", "one_model", "responses"]
