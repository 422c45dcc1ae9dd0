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
@pytest.mark.parametrize("name", ["llama", "qwen3", "phi3", "bloom"])
def test_a_qlora_step(stock_and_patched, name, checkpointing):
    def step(model):
        model = peft.prepare_model_for_kbit_training(model, checkpointing)
        model = add_lora(model).train()
        labels = TOKENS.masked_fill(MASK == 0, -100)
        model(TOKENS, attention_mask=MASK, labels=labels, use_cache=False).loss.backward()
        gradients = [p.grad.flatten() for p in model.parameters() if p.requires_grad]
        torch.optim.SGD(model.parameters(), lr=0.01).step()
        return torch.cat(gradients), logits(model.eval())

    with counting() as calls:
        theirs, ours = map(step, stock_and_patched(name))
    assert calls.count("qkv") >= 2 and calls.count("linear") >= 4
    assert distance(ours[0], theirs[0]) < 3 * CLOSE
    assert distance(ours[1], theirs[1]) < CLOSE


def qlora_pair(stock_and_patched, name, **options):
    return [add_lora(model).train() for model in stock_and_patched(name, **options)]


def loss_of(model, mask=MASK):
    return model(TOKENS, attention_mask=mask, labels=TOKENS, use_cache=False).loss


def adapter_gradients(model, loss, **options):
    learned = [p for p in model.parameters() if p.requires_grad]
    return torch.cat([g.flatten() for g in torch.autograd.grad(loss, learned, **options)])


@pytest.mark.parametrize("mask", [None, MASK], ids=["whole", "padded"])
@pytest.mark.parametrize("name", ["llama", "qwen3", "phi3"])
def test_a_step_keeps_less_than_stocks(stock_and_patched, name, mask):
    def kept_bytes(model):
        storages = {}

        def keep(tensor):
            if tensor.dtype is not torch.bool:  # the model's one mask, which all blocks share
                storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            loss_of(model, mask)
        weights = {each.untyped_storage().data_ptr() for each in model.parameters()}
        return sum(storages[address].nbytes() for address in storages.keys() - weights)

    theirs, ours = map(kept_bytes, qlora_pair(stock_and_patched, name))
    assert ours < 0.8 * theirs


def test_a_second_derivative_though_stocks_sdpa_has_none(stock_and_patched):
    def second(model):
        first = adapter_gradients(model, loss_of(model, MASK.flip(1)), create_graph=True)
        return adapter_gradients(model, first.square().sum())

    theirs, _ = qlora_pair(stock_and_patched, "llama", attn_implementation="eager")
    _, ours = qlora_pair(stock_and_patched, "llama", attn_implementation="sdpa")
    assert distance(second(ours), second(theirs)) < 10 * CLOSE


@pytest.mark.parametrize("hooked", [False, True], ids=["blocks", "attention alone"])
def test_a_cpu_keeps_float32_under_autocast(stock_and_patched, hooked):
    theirs, ours = qlora_pair(stock_and_patched, "llama")
    if hooked:
        ours.get_base_model().model.layers[0].mlp.register_forward_hook(lambda *_: None)
    exact = adapter_gradients(theirs, loss_of(theirs))
    with torch.autocast("cpu", torch.bfloat16):
        stock_loss, our_loss = loss_of(theirs), loss_of(ours)
        with torch.no_grad():
            assert torch.equal(loss_of(ours), our_loss)
    error = distance(adapter_gradients(ours, our_loss), exact)
    assert error < distance(adapter_gradients(theirs, stock_loss), exact)
