"""PEFT's adapters on a patched model, against the same adapters on the stock one."""

import pytest
import torch

from nf4fuse import FallbackWarning, patch, unpatch
from tiny import CLOSE, MASK, TOKENS, add_lora, counting, distance, logits, padded_logits

peft = pytest.importorskip("peft", reason="needs peft: install nf4fuse[hf]")
pytestmark = pytest.mark.filterwarnings("ignore:(Merge|Unmerge) lora")


def assert_fused_and_close(ours, theirs):
    with counting() as calls:
        assert distance(padded_logits(ours), padded_logits(theirs)) < CLOSE
    assert calls.count("qkv") == calls.count("attention") == 2 * 3


@pytest.mark.parametrize("patched_first", [False, True])
@pytest.mark.parametrize("name", ["llama", "qwen3", "phi3", "bloom"])
def test_a_plain_lora_stays_fused(stock_and_patched, name, patched_first):
    theirs, ours = stock_and_patched(name)
    base = logits(theirs)
    if not patched_first:
        unpatch(ours)
    theirs, ours = add_lora(theirs), add_lora(ours)
    if not patched_first:
        assert len(patch(ours, strict=True).fused) == 2
    assert_fused_and_close(ours, theirs)
    assert distance(logits(ours), base) > 0.1


def test_switched_combined_disabled_and_merged(stock_and_patched):
    pair = [add_lora(model, ["v_proj", "o_proj"]) for model in stock_and_patched("llama")]
    second = {"r": 2, "target_modules": ["q_proj", "v_proj"], "init_lora_weights": False}
    seen = [logits(pair[0])]
    for change in (
        lambda m: (m.add_adapter("second", peft.LoraConfig(**second)), m.set_adapter("second")),
        lambda m: m.base_model.set_adapter(["default", "second"]),
        lambda m: (m.set_adapter("default"), m.merge_adapter()),
        lambda m: m.base_model.disable_adapter_layers(),  # the next call unmerges
        lambda m: m.base_model.enable_adapter_layers(),
    ):
        for model in pair:
            torch.manual_seed(4)
            change(model)
        assert_fused_and_close(*pair[::-1])
        seen.append(logits(pair[1]))
        assert distance(*seen[-2:]) > 0.05
    theirs, ours = (model.merge_and_unload() for model in pair)
    assert_fused_and_close(ours, theirs)


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        (lambda **k: peft.LoraConfig(use_dora=True, init_lora_weights=False, **k), "Dora"),
        (lambda **k: peft.IA3Config(feedforward_modules=[], init_ia3_weights=False, **k), "ia3"),
    ],
    ids=["dora", "ia3"],
)
def test_another_kind_of_adapter_falls_back_and_says_so(stock_and_patched, config, reason):
    def adapt(model):
        torch.manual_seed(1)
        return peft.get_peft_model(model, config(target_modules=["k_proj"])).eval()

    theirs, ours = map(adapt, stock_and_patched("llama"))
    with pytest.warns(FallbackWarning, match=f"k_proj has an adapter that is no plain.*{reason}"):
        assert distance(padded_logits(ours), padded_logits(theirs)) < CLOSE
    assert patch(theirs).fused == []


def test_a_batch_of_mixed_adapters_falls_back_and_says_so(stock_and_patched):
    theirs, ours = map(add_lora, stock_and_patched("llama"))
    names = {"adapter_names": ["default", "__base__"]}
    with pytest.warns(FallbackWarning, match="q_proj has a hook"):
        assert distance(logits(ours, **names), logits(theirs, **names)) < CLOSE
    assert_fused_and_close(ours, theirs)


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("name", ["llama", "qwen3", "bloom"])
def test_a_qlora_step(stock_and_patched, name, checkpointing):
    def step(model):
        model = peft.prepare_model_for_kbit_training(model, checkpointing)
        model = add_lora(model, lora_dropout=0.1).train()
        labels = TOKENS.masked_fill(MASK == 0, -100)
        model(TOKENS, attention_mask=MASK, labels=labels, use_cache=False).loss.backward()
        gradients = [p.grad.flatten() for p in model.parameters() if p.requires_grad]
        torch.optim.SGD(model.parameters(), lr=0.01).step()
        return torch.cat(gradients), logits(model.eval())

    with counting() as calls:
        theirs, ours = map(step, stock_and_patched(name))
    assert calls.count("attention") == (6 if checkpointing else 4)
    assert distance(ours[0], theirs[0]) < 3 * CLOSE
    assert distance(ours[1], theirs[1]) < CLOSE
