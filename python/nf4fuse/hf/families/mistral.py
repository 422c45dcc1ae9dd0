"""Mistral, Mixtral and Ministral 3."""

from typing import Any

from torch import Tensor

from . import llama
from .record import AttentionModule, Family, Rotary, window_of_model


def _query_factors(module: Any, positions: Tensor) -> Tensor:
    settings = module.config.rope_parameters
    beta = settings.get("llama_4_scaling_beta")
    context = settings.get("original_max_position_embeddings")
    factors: Tensor = module.home.get_llama_4_attn_scale(positions, beta, context)
    return factors[:, 0]


MISTRAL = Family("mistral", "Mistral", llama.block, window=window_of_model)
MIXTRAL = Family("mixtral", "Mixtral", llama.block, window=window_of_model)
MINISTRAL3 = Family(
    "ministral3",
    "Ministral3",
    llama.block,
    attention=AttentionModule(
        parameters="hidden_states position_embeddings attention_mask position_ids cache"
    ),
    rotary=Rotary(query_factors=_query_factors),
    window=window_of_model,
)
