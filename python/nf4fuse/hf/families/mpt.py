"""MPT, with ALiBi."""

from typing import Any

from torch import Tensor

from .builder import Builder, Value
from .record import Alibi, AlibiTerms, Arguments, AttentionModule, Family


def _block(b: Builder, layer: Any, x: Value) -> Value:
    x = b.add(x, b.attend(layer.attn, b.norm(layer.norm_1, x)))
    normed = b.norm(layer.norm_2, x)
    mlp = layer.ffn
    return b.add(x, b.mlp(mlp, normed, up=mlp.up_proj, activation=mlp.act, down=mlp.down_proj))


def _alibi_of_model(model: Any, positions: int, like: Tensor) -> AlibiTerms:
    """Its table counts back from the last key, so one step of it is the slope."""
    table = model.build_mpt_alibi_tensor(model.num_heads, 2, device=like.device)
    return AlibiTerms(slopes=-table[:, 0, 0].float())


def _alibi_of_call(module: Any, arguments: Arguments, keys: int) -> Tensor | None:
    bias = arguments["position_bias"]
    return None if bias is None else bias[..., -keys:]


MPT = Family(
    "mpt",
    "Mpt",
    _block,
    block_suffix="Block",
    returns_pair=True,
    attention=AttentionModule(
        parameters="hidden_states position_bias cache attention_mask",
        qkv=("Wqkv",),
        out="out_proj",
        scale="softmax_scale",
        clip="clip_qkv",
        is_always_eager=True,
        mask_hides=True,
        dropout=lambda module: module.attn_dropout_p if module.training else 0.0,
    ),
    rotary=None,
    alibi=Alibi(_alibi_of_model, _alibi_of_call),
    blocks="blocks",
    final_norm="norm_f",
)
