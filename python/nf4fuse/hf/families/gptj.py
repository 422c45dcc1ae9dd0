"""GPT-J, whose two branches read the same input."""

from typing import Any

from .builder import Builder, Value
from .record import AttentionModule, Family, Rotary


def _block(b: Builder, layer: Any, x: Value) -> Value:
    normed = b.norm(layer.ln_1, x)
    x = b.add(x, b.attend(layer.attn, normed))
    mlp = layer.mlp
    return b.add(x, b.mlp(mlp, normed, up=mlp.fc_in, activation=mlp.act, down=mlp.fc_out))


GPTJ = Family(
    "gptj",
    "GPTJ",
    _block,
    block_suffix="Block",
    attention=AttentionModule(
        out="out_proj", after=lambda module, _, out: module.resid_dropout(out)
    ),
    rotary=Rotary(sin_first=True, doubled=False, interleaved=True),
    blocks="h",
    final_norm="ln_f",
)
