"""PEFT's LoRAs on NF4 experts and on routers, against stock PEFT on floats of the same values."""

import copy
import pickle

import pytest
import torch

import nf4fuse
import tiny
from nf4fuse import load
from nf4fuse.backends.program import Projection
from nf4fuse.hf.description.experts import read_experts, read_router
from nf4fuse.hf.description.layers import LayerReader
from nf4fuse.hf.families.record import Family
from nf4fuse.hf.reasons import UnsupportedError
from nf4fuse.ops.stepwise.experts import MixtureCall
from problems import run_ops
from solo import PROMPTS
from test_engine import check_on_the_engine
from test_mixtures import OTHERS
from tiny import CLOSE, TOKENS, add_lora, distance, logits, save_model, stock

peft = pytest.importorskip("peft", reason="needs peft: install nf4fuse[hf]")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft", "ignore:part of the model")

STACKS = ["experts.gate_up_proj", "experts.down_proj"]
ON_EXPERTS = {"targets": ["q_proj"], "target_parameters": STACKS, "task_type": "CAUSAL_LM"}
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    folders = {}

    def folder(name):
        if name not in folders:
            folders[name] = save_model(tmp_path_factory.mktemp(name), name, **OTHERS.get(name, {}))
        return folders[name]

    return folder


@pytest.fixture
def both(folder_of):
    """Gives stock's model and ours, with the same adapter."""

    def build(name, **options):
        theirs = add_lora(stock(folder_of(name)), **options)
        ours = add_lora(load(folder_of(name), quantize_experts=True), **options)
        assert not peft.set_peft_model_state_dict(ours, state_of(theirs)).unexpected_keys
        return theirs, ours

    return build


def state_of(model):
    return peft.get_peft_model_state_dict(model)


def gradients(model, loss):
    model.zero_grad()
    loss(model).backward()
    return {name: each.grad for name, each in model.named_parameters() if each.requires_grad}


def own_loss(model):
    return model(input_ids=TOKENS, labels=TOKENS, use_cache=False).loss


def our_loss(model):
    return -nf4fuse.token_logprobs(model, TOKENS, TOKENS).mean()


def assert_same_gradients(actual, expected):
    assert actual.keys() == expected.keys()
    for name, gradient in expected.items():
        assert distance(actual[name], gradient) < 5e-3, name


@pytest.mark.parametrize(
    "name", ["qwen3_moe", pytest.param("mixtral", marks=slow), pytest.param("olmoe", marks=slow)]
)
def test_all_linear_runs_on_the_engine_and_trains_on_the_kernels(both, name, monkeypatch):
    theirs, ours = both(name, task_type="CAUSAL_LM")
    assert any(".experts." in key for key in state_of(ours))
    assert any(".gate." in key for key in state_of(ours))
    check_on_the_engine(theirs, ours, PROMPTS[:1])
    expected = gradients(theirs.train(), own_loss)
    monkeypatch.delattr(MixtureCall, "composed")
    monkeypatch.delattr(nf4fuse.hf.experts, "project_experts")
    assert_same_gradients(gradients(ours.train(), own_loss), expected)
    assert_same_gradients(gradients(ours, our_loss), expected)
    for reentrant in (False, True):
        tiny.checkpointing(ours, reentrant)
        assert_same_gradients(gradients(ours, own_loss), expected)
        assert_same_gradients(gradients(ours, our_loss), expected)


@pytest.mark.parametrize("name", ["gpt_oss", pytest.param("qwen3_moe", marks=slow)])
def test_an_unpatched_model_has_them_too_and_may_be_patched_later(both, name):
    theirs, ours = both(name, **ON_EXPERTS)
    expected = gradients(theirs, own_loss)
    for change in (nf4fuse.unpatch, nf4fuse.patch):
        change(ours)
        assert distance(logits(ours), logits(theirs)) < CLOSE
        assert_same_gradients(gradients(ours, own_loss), expected)


@pytest.mark.parametrize("name", ["qwen3_moe", pytest.param("gpt_oss", marks=slow)])
def test_adapters_go_both_ways_between_stock_and_nf4(folder_of, tmp_path, name):
    folder = folder_of(name)
    ours = add_lora(load(folder, quantize_experts=True), **ON_EXPERTS)
    ours.save_pretrained(tmp_path / "ours")
    theirs = peft.PeftModel.from_pretrained(stock(folder), tmp_path / "ours")
    assert distance(logits(theirs), logits(ours)) < CLOSE
    theirs.save_pretrained(tmp_path / "theirs")
    assert torch.equal(logits(load(tmp_path / "theirs", quantize_experts=True)), logits(ours))


def test_adapters_are_disabled_switched_and_combined(both):
    theirs, ours = models = both("qwen3_moe", **ON_EXPERTS)
    config = peft.LoraConfig(r=3, target_modules=[], target_parameters=STACKS, lora_alpha=9)
    config.init_lora_weights = False
    for model in models:
        torch.manual_seed(2)
        model.add_adapter("second", copy.deepcopy(config))
    seen = []
    for active in (["default"], ["second"], ["default", "second"]):
        for model in models:
            model.base_model.set_adapter(active)
        seen.append(logits(ours))
        assert distance(seen[-1], logits(theirs)) < CLOSE
    check_on_the_engine(theirs, ours, PROMPTS[:1])
    with theirs.disable_adapter(), ours.disable_adapter():
        seen.append(logits(ours))
        assert distance(seen[-1], logits(theirs)) < CLOSE
    assert min(distance(seen[i], seen[i - 1]) for i in range(4)) > 10 * CLOSE
    for clone in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert torch.equal(logits(clone), seen[2])
    assert torch.equal(logits(ours.unload()), seen[3])


@slow
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_patched_trainer_moves_them_as_stock_does(both, tmp_path):
    moved = []
    for model in (models := both("qwen3_moe", task_type="CAUSAL_LM")):
        settings = {"max_steps": 2, "optim": "sgd", "learning_rate": 0.1, "use_cpu": True}
        settings |= {"save_strategy": "no", "report_to": [], "gradient_checkpointing": True}
        args = tiny.transformers.TrainingArguments(tmp_path, **settings)
        rows = [{"input_ids": ids, "labels": ids} for ids in TOKENS.tolist()]
        trainer = tiny.transformers.Trainer(model, args, train_dataset=rows)
        if model is models[1]:
            assert nf4fuse.patch(trainer, strict=True).losses == ("model",)
        trained = [each for each in model.parameters() if each.requires_grad]
        before = torch.nn.utils.parameters_to_vector(trained)
        trainer.train()
        moved.append(torch.nn.utils.parameters_to_vector(trained) - before)
    assert distance(moved[1], moved[0]) < 2e-3


def test_what_nf4_experts_cannot_do_is_refused(folder_of):
    def adapted(**options):
        return add_lora(load(folder_of("gpt_oss"), quantize_experts=True), [], **options)

    with pytest.raises(ValueError, match="lora_dropout"):
        adapted(target_parameters=STACKS, lora_dropout=0.1)
    with pytest.raises(ValueError, match="only on their weights, got 'down_proj_bias'"):
        adapted(target_parameters=["experts.down_proj_bias"])
    ours = adapted(target_parameters=STACKS)
    before = logits(ours)
    with pytest.raises(ValueError, match=r"cannot be merged into NF4 experts.*nf4fuse merge"):
        ours.merge_and_unload()
    assert torch.equal(logits(ours), before)


def test_dense_experts_have_their_loras_on_the_engine(folder_of):
    theirs, ours = (add_lora(stock(folder_of("qwen3_moe")), **ON_EXPERTS) for _ in range(2))
    nf4fuse.patch(ours)
    check_on_the_engine(theirs, ours, PROMPTS[:1])


def test_gpt_oss_is_read_as_an_op(both):
    targets = [*STACKS, "router.weight"]
    models = both("gpt_oss", targets=[], target_parameters=targets)
    theirs, ours = mlps = [model.base_model.model.model.layers[0].mlp for model in models]
    for mlp in mlps:
        torch.manual_seed(0)
        mlp.experts.get_base_layer().limit = 1.0
        for name, parameter in mlp.named_parameters():
            if name.endswith("bias"):
                parameter.data.normal_()
    family = Family("gpt_oss", "GptOss", None)
    layers = LayerReader(torch.float32, torch.device("cpu"))
    routing, router = read_router(ours.router, family, layers)
    op = read_experts(ours.experts, family, layers, routing, router.top_k, True)
    ops = [Projection("x", (routing,), ("logits",)), op._replace(x="x", logits="logits", out="y")]
    x = torch.randn(1, 9, routing.weight.shape[1])
    (y,) = run_ops(ops, {"x": x}, {"y": x.shape}, "cpu")
    assert distance(y, theirs(x)[0]) < CLOSE
    with pytest.raises(UnsupportedError, match=r"transposed; .* quantize_experts=True"):
        read_experts(theirs.experts, family, layers, routing, router.top_k, True)
