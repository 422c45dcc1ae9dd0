"""Miniature models, with weights large enough that attention is far from uniform."""

import contextlib
import copy
import json
import math
import os
import tempfile
import warnings
from unittest import mock

import pytest
import torch

import nf4fuse
from nf4fuse import NF4Weight
from nf4fuse.backends import cpu, program
from nf4fuse.hf.experts import nf4_class, quantize_parameter, stack_names

for _module in ("bitsandbytes", "accelerate", "transformers"):
    pytest.importorskip(_module, reason=f"needs {_module}: install nf4fuse[hf]")

import transformers  # noqa: E402

_DEQUANTIZE = torch.library.get_kernel("bitsandbytes::dequantize_4bit", "CPU")


def _dequantize_as_one_row(keys, packed, absmax, blocksize, kind, shape, dtype):
    """With AVX-512, bitsandbytes takes the wrong scales where a block spans two rows."""
    flat = [math.prod(shape)] if shape[-1] % blocksize else shape
    return _DEQUANTIZE.call_boxed(keys, packed, absmax, blocksize, kind, flat, dtype).view(shape)


_BITSANDBYTES = torch.library.Library("bitsandbytes", "IMPL")
with warnings.catch_warnings(action="ignore"):  # torch warns of any override
    _BITSANDBYTES.impl(
        "dequantize_4bit", _dequantize_as_one_row, "CPU", with_keyset=True, allow_override=True
    )

TOKENS = torch.tensor([[5, 17, 3, 40, 22, 9, 61, 30], [8, 2, 77, 14, 51, 33, 6, 90]])
ATTENTIONS = ["model.layers.0.self_attn", "model.layers.1.self_attn"]


CLOSE = 1e-3
BYTE_VOCABULARY = 259
MASK = torch.tensor([[0, 0, 0, 1, 1, 1, 1, 1], [1] * 8])

_COMMON = {"vocab_size": 96, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
_COMMON |= {"initializer_range": 0.2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
_COMMON |= {"tie_word_embeddings": False}  # a tied random model only repeats its last token
_LLAMA = {"intermediate_size": 128, "num_key_value_heads": 2}
_MIXED = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
_GEMMA = _LLAMA | _MIXED | {"head_dim": 32, "query_pre_attn_scalar": 20}
_GEMMA |= {"attn_logit_softcapping": 2.0}
_EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2}
_MINISTRAL_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 65536.0,
    "attention_factor": 0.8,
}
_MINISTRAL_ROPE |= {"original_max_position_embeddings": 4, "llama_4_scaling_beta": 0.5}
_GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.22, "logits_scaling": 6.0}
_GRANITE |= {"attention_multiplier": 0.1}
_SIX_HEADS = {"hidden_size": 96, "num_attention_heads": 6}
_NEW_FALCON = {"new_decoder_architecture": True, "num_kv_heads": 2}
_PLAIN_FALCON = {"multi_query": False, "parallel_attn": False, "bias": True}
_DELTA = _LLAMA | {"head_dim": 32, "linear_key_head_dim": 16, "linear_value_head_dim": 32}
_DELTA |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "num_hidden_layers": 3}
_DELTA |= {"rms_norm_eps": 1e-3}  # or the norm of a head whose q and k hardly meet amplifies noise
_DELTA |= {"layer_types": ["full_attention", "linear_attention", "full_attention"]}
_DELTA_EXPERTS = _DELTA | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_DELTA_EXPERTS |= {"shared_expert_intermediate_size": 32, "initializer_range": 0.15}
_DELTA_EXPERTS |= {"layer_types": ["full_attention", "full_attention", "linear_attention"]}
GEMMA_4 = _LLAMA | _MIXED | {"head_dim": 16, "global_head_dim": 32}
GEMMA_4 |= {"hidden_size_per_layer_input": 0}
GEMMA_4_EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2}
GEMMA_4_EXPERTS |= {"moe_intermediate_size": 32}
_K_AS_V = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
# As E2B: an embedding for each layer, and last layers that read the first ones' keys.
_GEMMA_4_SMALL = {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": BYTE_VOCABULARY}
_GEMMA_4_SMALL |= {"num_hidden_layers": 4, "layer_types": _MIXED["layer_types"] * 2}
_GEMMA_4_SMALL |= {"num_kv_shared_layers": 2, "final_logit_softcapping": 4.0}
# By model type, and after a dash the variant.
CONFIGS = {
    "llama": _LLAMA,
    "mistral": _LLAMA | {"sliding_window": 4},
    "qwen2": _LLAMA | _MIXED | {"use_sliding_window": True},
    "qwen3": _LLAMA | {"head_dim": 32},
    "mixtral": _LLAMA | _EXPERTS | {"sliding_window": 4},
    "qwen3_moe": _LLAMA | _EXPERTS | {"moe_intermediate_size": 32, "mlp_only_layers": [1]},
    "olmoe": _LLAMA | _EXPERTS,
    "smollm3": _LLAMA | _MIXED | {"use_sliding_window": True, "no_rope_layers": [0, 1]},
    "ministral3": _LLAMA | {"head_dim": 16, "rope_parameters": _MINISTRAL_ROPE},
    "olmo2": _LLAMA,
    "olmo3": _LLAMA | _MIXED,
    "granite": _LLAMA | _GRANITE,
    "gemma2": _GEMMA,
    "gemma3_text": _GEMMA,
    "gemma4_text": GEMMA_4 | _GEMMA_4_SMALL,
    "gemma4_text-experts": GEMMA_4 | GEMMA_4_EXPERTS | _K_AS_V,
    "gemma4_unified_text": GEMMA_4 | _K_AS_V,
    "gpt_oss": _LLAMA | _MIXED | _EXPERTS | {"head_dim": 16, "intermediate_size": 32},
    "qwen3_5_text": _DELTA,
    "qwen3_5_moe_text": _DELTA_EXPERTS,
    "qwen3_next": _DELTA_EXPERTS | {"mlp_only_layers": [0, 1], "norm_topk_prob": False},
    "phi": _LLAMA | {"partial_rotary_factor": 0.5},
    "phi-layernorm": _LLAMA | {"qk_layernorm": True},
    "phi3": _LLAMA | {"partial_rotary_factor": 0.75},
    "gptj": {"rotary_dim": 8},
    "gpt_neox": {"intermediate_size": 128},
    "gpt_neox-unrotated": {
        "intermediate_size": 128,
        "rotary_pct": 0.0,
        "use_parallel_residual": False,
    },
    "falcon": {},
    "falcon-plain": _PLAIN_FALCON,
    "falcon-new": _NEW_FALCON,
    "falcon-alibi": _PLAIN_FALCON | _SIX_HEADS | {"alibi": True},
    "falcon-new-alibi": _NEW_FALCON | {"alibi": True},
    "bloom": _SIX_HEADS,
    "bloom-normed": {"apply_residual_connection_post_layernorm": True},
    "mpt": _SIX_HEADS,
    "mpt-clip": {"attn_config": {"clip_qkv": 0.1, "softmax_scale": 20.0}},
}
# Changes to the configs of some families with recurrent layers.
_HYBRID = _LLAMA | {"head_dim": 16, "layer_types": ["linear_attention", "full_attention"]}
RECURRENT = {
    "minimax": _HYBRID | _EXPERTS | {"block_size": 4},
    "qwen3_5_text": {},
    "lfm2": _LLAMA | {"layer_types": ["conv", "full_attention"]},
    "jamba": _LLAMA | {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1},
}
NEWEST = "gemma4", "gpt_oss", "qwen3_5", "qwen3_next"  # the starts of their names
ONLY_ATTENTION = [name for name, each in CONFIGS.items() if "linear_num_key_heads" not in each]
VERSION = tuple(map(int, transformers.__version__.split(".")[:2]))
# Before these versions their attention is other code, which `patch` skips.
_FUSED_SINCE = {"gptj": (5, 24), "falcon": (5, 25), "qwen3_5": (5, 24), "qwen3_next": (5, 24)}
OLD_CODE = tuple(name for name, since in _FUSED_SINCE.items() if since > VERSION)
# Every family is compared with stock in its logits, on the engine and in training. Its other tests
# are slow ones, unless it is among these, which have most of the features.
_VARIED = "llama", "mixtral", "gemma4_text", "gpt_oss", "qwen3_5_text", "falcon-alibi", "bloom"


def skip_if_old(name):
    if name.startswith(OLD_CODE):
        pytest.skip("this family is fused on newer transformers only")


def mostly_slow(names=CONFIGS):
    """Parametrizes a test by `name`."""
    slow = [pytest.param(name, marks=() if name in _VARIED else pytest.mark.slow) for name in names]
    return pytest.mark.parametrize("name", slow)


def config(name, **changes):
    settings = copy.deepcopy(_COMMON | CONFIGS.get(name, {}) | changes)
    return transformers.AutoConfig.for_model(name.split("-")[0], **settings)


def recurrent_blocks(model):
    """Whether each of its blocks is."""
    kinds = getattr(model.config, "layer_types", None) or [""] * model.config.num_hidden_layers
    return [kind == "linear_attention" for kind in kinds]


def attentions(model):
    return recurrent_blocks(model).count(False)


def _build(name, **changes):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config(name, **changes))
    for parameter in model.parameters():
        if parameter.ndim == 1:  # biases and norms
            parameter.data += torch.randn_like(parameter) / 3
    for module in model.modules():
        if hasattr(module, "layer_scalar"):
            module.layer_scalar += torch.randn(1) / 5
        if hasattr(module, "A_log"):  # from a long memory to a short one
            module.A_log.data.view(-1).copy_(torch.linspace(-6, 1, module.A_log.numel()))
        if hasattr(module, "down_proj_bias"):
            module.gate_up_proj_bias.data.normal_()
            module.down_proj_bias.data.normal_()
    return model


def save_model(folder, name="llama", dtype=torch.float32, **changes):
    _build(name, **changes).to(dtype).save_pretrained(folder)
    return folder


def save_llama(folder, dtype=torch.float32, **changes):
    return save_model(folder, "llama", dtype, **changes)


def edit_json(path, **changes):
    """A value of None takes its key out."""
    content = json.loads(path.read_text()) | changes
    kept = {key: value for key, value in content.items() if changes.get(key, 0) is not None}
    path.write_text(json.dumps(kept))


def edit_tensors(folder, change):
    from safetensors import torch as files

    (path,) = folder.glob("*.safetensors")
    tensors = change(files.load(path.read_bytes()))
    path.unlink()  # a loaded model may have it mapped
    files.save_file(tensors, path, {"format": "pt"})


def dense(name="llama", **changes):
    """A float model that is never saved, with the vocabulary of `byte_tokenizer`."""
    return _build(name, vocab_size=BYTE_VOCABULARY, **changes).eval()


def loaded(**changes):
    """A Llama in NF4 that runs on the engine, with the vocabulary of `byte_tokenizer`."""
    with tempfile.TemporaryDirectory() as folder:
        save_llama(folder, **{"vocab_size": BYTE_VOCABULARY} | changes)
        return nf4fuse.load(folder, device_map="cpu")


def scripted(*scripts, **changes):
    """A model that follows each script, a pair of ids: it greedily answers a prompt with those.

    Its blocks are random, and its head is solved for. So it needs no hook, and a script plays only
    after its very prompt.
    """
    count = sum(len(answer) for _, answer in scripts)
    sizes = {"hidden_size": 128 * (count // 96 + 1), "head_dim": 32, "num_hidden_layers": 1}
    model = loaded(**sizes | {"initializer_range": 0.1} | changes)
    with torch.no_grad():
        states = torch.cat([
            model.model(torch.tensor([prompt + answer[:-1]])).last_hidden_state[0, -len(answer) :]
            for prompt, answer in scripts
        ])  # fmt: skip
        tokens = torch.tensor([token for _, answer in scripts for token in answer])
        wanted = 30.0 * torch.nn.functional.one_hot(tokens, model.config.vocab_size)
        head = torch.linalg.pinv(states.double(), rtol=1e-5) @ wanted.double()
        model.lm_head.weight.copy_(head.T)
        assert torch.equal(model.lm_head(states).argmax(1), tokens), "two scripts disagree"
    return model


def looping(model):
    """Makes it repeat its last token, as drafts like: the head gets its embedding, enlarged."""
    model.lm_head.weight.data.copy_(model.model.embed_tokens.weight * 4)
    model.model.embed_tokens.weight.data *= 100
    return model


def byte_tokenizer(adds_start=False):
    """A token for each byte, so that characters span tokens."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

    names = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({name: i for i, name in enumerate(names)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    if adds_start:
        core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    template = "{% for m in messages %}<s>{{ m.role }}:{{ m.content }}{% endfor %}"
    template += "{% if add_generation_prompt %}<s>assistant:{% endif %}"
    specials = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, chat_template=template, **specials
    )


@contextlib.contextmanager
def watching(model):
    """Collects the ids of each call of the model. Its hook takes the model off the engine."""
    seen = []
    embedding = model.get_input_embeddings()
    hook = embedding.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    with hook, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*not on its engine: .* has a hook")
        yield seen


@contextlib.contextmanager
def fallbacks():
    """Collects the messages of all FallbackWarnings, repeated ones too."""
    messages = []
    with warnings.catch_warnings(record=True, action="always") as seen:
        yield messages
    messages += [str(each.message) for each in seen if each.category is nf4fuse.FallbackWarning]


def nf4(**changes):
    options = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"} | changes
    return transformers.BitsAndBytesConfig(**options)


def linear4bit(dense, device="cpu", nested=False):
    import bitsandbytes as bnb

    sizes = dense.in_features, dense.out_features, dense.bias is not None
    layer = bnb.nn.Linear4bit(*sizes, compress_statistics=nested, quant_type="nf4")
    layer.load_state_dict(dense.state_dict())
    layer.support_avx512bf16_for_cpu = False
    return layer.to(device).eval()


def stock(folder, quantization=None, dtype=torch.float32, device="cpu", **options):
    """Quantized and unpatched. bitsandbytes' bfloat16 CPU kernel is off, as it is no oracle.

    Experts stay floats, with the values that they have in NF4.
    """
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=quantization or nf4(), dtype=dtype, device_map=device, **options
    )
    for name, layer in list(model.named_modules()):
        if type(layer).__name__ == "FalconLinear":  # which transformers leaves dense
            model.set_submodule(name, linear4bit(layer, device))
    for module in model.modules():
        for name in stack_names(module):  # transformers leaves them dense
            values = getattr(module, name).data
            values = values.mT if module.is_transposed else values
            values.copy_(NF4Weight.quantize(values.flatten(0, 1)).dequantize().view(values.shape))
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
    return model


def with_nf4_experts(model):
    """Those of `stock` hold NF4's values already, so none changes."""
    for module in model.modules():
        if names := stack_names(module):
            module.__class__ = nf4_class(type(module))
            for name in names:
                values = getattr(module, name)
                values = values.mT if module.is_transposed else values
                setattr(module, name, quantize_parameter(values, False))
    return model


def add_lora(model, targets="all-linear", **options):
    peft = pytest.importorskip("peft", reason="needs peft: install nf4fuse[hf]")
    torch.manual_seed(1)
    config = peft.LoraConfig(r=4, target_modules=targets, **{"init_lora_weights": False} | options)
    return peft.get_peft_model(model, config).eval()


def checkpointing(model, reentrant):
    with warnings.catch_warnings(action="ignore"):  # the name that all versions know
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model.enable_input_require_grads()


def dequantized(model):
    """Puts float layers with the same values in place of the NF4 ones."""
    for name, layer in list(model.named_modules()):
        if type(layer).__name__ == "Linear4bit" and hasattr(layer, "compute_dtype"):
            floats = torch.nn.Linear(layer.in_features, layer.out_features).requires_grad_(False)
            floats.weight.copy_(NF4Weight.from_bitsandbytes(layer).dequantize())
            floats.bias = layer.bias
            model.set_submodule(name, floats)
    return model


def logits(model, tokens=TOKENS, **options):
    with torch.no_grad():
        return model(input_ids=tokens.to(model.device), **options).logits.cpu()


def padded_logits(model, cache=None, steps=(5, 2, 1)):
    """Of the real tokens of a left-padded batch, fed through a cache in those steps."""
    cache = transformers.DynamicCache(config=model.config) if cache is None else cache
    mask, parts, end = MASK.to(model.device), [], 0
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    for step in steps:
        first, end = end, end + step
        options = {"attention_mask": mask[:, :end], "position_ids": positions[:, first:end]}
        parts.append(logits(model, TOKENS[:, first:end], past_key_values=cache, **options))
    assert cache.get_seq_length() == end
    return torch.cat(parts, 1)[MASK[:, :end] == 1]


@contextlib.contextmanager
def counting():
    """Collects what the CPU kernels are asked: "qkv", "linear", "attention", "head" or "step".

    A fused block counts as a "block", and as its "qkv" and its "attention"; or else as its "qkvzba"
    and its "delta_net".
    """
    calls, project, attend, run = [], cpu.project, cpu.attend, cpu.Program.run

    def kind_of(segments):
        is_dense = isinstance(segments[0].weight, torch.Tensor)
        if len(segments) == 6:
            return "qkvzba"
        return (
            "qkv" if len(segments) > 2 or segments[0].rotates else "head" if is_dense else "linear"
        )

    def counted_project(x, segments, *rest):
        calls.append(kind_of(segments))
        project(x, segments, *rest)

    def counted_attend(*arguments):
        calls.append("attention")
        attend(*arguments)

    def counted_run(self, *arguments):
        if any(isinstance(op, program.Attention) for op in self.ops):
            calls.append("step")
        elif "heads" in program.inputs_of(self.ops):  # the block began with the last "qkv"
            calls.insert(max(i for i, call in enumerate(calls) if call.startswith("qkv")), "block")
        elif isinstance(self.ops[0], program.DeltaNet):
            calls.append("delta_net")
        elif isinstance(self.ops[0], program.Projection):
            calls.append(kind_of(self.ops[0].segments))
        else:
            calls.append("experts")
        run(self, *arguments)

    with (
        mock.patch.multiple(cpu, project=counted_project, attend=counted_attend),
        mock.patch.object(cpu.Program, "run", counted_run),
    ):
        yield calls


def on_backend(name):
    """Sends a patched model's calls there, even with its tensors on the CPU."""
    return mock.patch.dict(os.environ, NF4FUSE_BACKEND=name)


def distance(actual, expected):
    """Relative RMS."""
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()
