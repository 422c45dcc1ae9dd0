"""Decodes the experts of gpt-oss's MXFP4 checkpoints as they load, one tensor at a time.

A stack NAME of [experts, out, in] is stored as two tensors of bytes. NAME_blocks is
[experts, out, in / 32, 16], with two 4-bit floats in a byte. NAME_scales is
[experts, out, in / 32], with the exponent that each block of 32 shares.
"""

from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import ConversionOps, WeightConverter
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from .faults import wrong_shape

_BLOCK_VALUES = 32
_NAN_SCALE = 255


def converters() -> list[WeightConverter]:
    return [
        WeightConverter([f"{name}_blocks", f"{name}_scales"], name, [_Decode()])
        for name in ("gate_up_proj", "down_proj")
    ]


class _Decode(ConversionOps):
    def convert(self, input_dict: dict[str, Any], **kwargs: Any) -> dict[str, Any]:  # type: ignore[override]
        name = kwargs["full_layer_name"]
        empty = kwargs["model"].get_parameter(name)
        experts, K, N = empty.shape  # gpt-oss's floats are transposed
        if K % _BLOCK_VALUES:
            raise ValueError(f"its rows of {K} do not fill MXFP4's blocks of {_BLOCK_VALUES}")
        shape = experts, N, K // _BLOCK_VALUES
        blocks = _part(input_dict, f"{name}_blocks", (*shape, _BLOCK_VALUES // 2))
        scales = _part(input_dict, f"{name}_scales", shape)
        if (scales == _NAN_SCALE).any():
            raise ValueError(f"{name}_scales holds {_NAN_SCALE}, which stands for NaN")
        # In the order that NF4 stores, so that quantizing needs no copy. Decoding takes several
        # times the memory of its result, so it goes by expert.
        floats = torch.empty(experts, N, K, dtype=empty.dtype, device=blocks.device)
        for expert in range(experts):
            own = slice(expert, expert + 1)
            floats[own] = convert_moe_packed_tensors(blocks[own], scales[own], dtype=empty.dtype).mT
        return {name: floats.mT}


def _part(tensors: dict[str, list[Tensor]], key: str, shape: tuple[int, ...]) -> Tensor:
    """One tensor of the checkpoint, which must have that shape.

    transformers has cast the bytes to the model's dtype, which holds each of them exactly.
    """
    found = tensors.get(key.rpartition(".")[2])
    if not found:
        raise ValueError(f"the checkpoint lacks {key}")
    if found[0].shape != shape:
        raise ValueError(wrong_shape(key, found[0].shape, shape))
    return found[0]
