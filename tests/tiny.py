"""Miniature Llama models, with weights large enough that attention is far from uniform."""

import pytest
import torch

for _module in ("bitsandbytes", "accelerate", "transformers"):
    pytest.importorskip(_module, reason=f"needs {_module}: install nf4fuse[hf]")

import transformers  # noqa: E402

TOKENS = torch.tensor([[5, 17, 3, 40, 22, 9, 61, 30], [8, 2, 77, 14, 51, 33, 6, 90]])
ATTENTIONS = ["model.layers.0.self_attn", "model.layers.1.self_attn"]


def save_llama(folder, dtype=torch.float32, **changes):
    torch.manual_seed(0)
    sizes = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes | heads | changes))
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_()
    model.generation_config.eos_token_id = None
    model.to(dtype).save_pretrained(folder)
    return folder


def nf4(**changes):
    options = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"} | changes
    return transformers.BitsAndBytesConfig(**options)


def stock(folder, quantization=None, dtype=torch.float32, device="cpu", **options):
    """Quantized and unpatched. bitsandbytes' bfloat16 CPU kernel is off, as it is no oracle."""
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=quantization or nf4(), dtype=dtype, device_map=device, **options
    )
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
    return model


def add_lora(model, targets="all-linear"):
    peft = pytest.importorskip("peft", reason="needs peft: install nf4fuse[hf]")
    torch.manual_seed(1)
    config = peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False)
    return peft.get_peft_model(model, config).eval()


def logits(model, tokens=TOKENS, **options):
    with torch.no_grad():
        return model(input_ids=tokens.to(model.device), **options).logits.cpu()


def distance(actual, expected):
    """Relative RMS."""
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()
