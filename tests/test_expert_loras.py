"""PEFT's LoRAs on NF4 experts and on routers, against stock PEFT on floats of the same values."""

import copy
import functools
import pickle

import pytest
import torch

import contract
import nf4fuse
import tiny
from expert_problems import Extended
from nf4fuse import backends, load
from nf4fuse.engine.model import activate_adapter
from nf4fuse.hf.loading.named_adapters import add_named
from nf4fuse.hf.loading.sources import Source
from nf4fuse.ops.stepwise.experts import MixtureCall
from solo import PROMPTS
from test_engine import check_on_the_engine
from tiny import CLOSE, TOKENS, add_lora, distance, logits, save_model, stock

peft = pytest.importorskip("peft", reason="needs peft: install nf4fuse[hf]")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

STACKS = ["experts.gate_up_proj", "experts.down_proj"]
ON_EXPERTS = {"targets": ["q_proj"], "target_parameters": STACKS, "task_type": "CAUSAL_LM"}
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    @functools.cache
    def folder(name):
        tiny.skip_if_old(name)
        return save_model(tmp_path_factory.mktemp(name), name)

    return folder


@pytest.fixture
def both(folder_of):
    """Gives stock's model and ours, with the same adapter."""

    def build(name, **options):
        base = load(folder_of(name), quantize_experts=True)
        floats = [path for path, each in base.named_modules() if not hasattr(each, "quant_state")]
        routers = [path for path in floats if path.endswith(("router.proj", "expert_gate"))]
        settings = tiny.nf4(llm_int8_skip_modules=["lm_head", *routers])
        theirs = add_lora(stock(folder_of(name), settings), **options)
        ours = add_lora(base, **options)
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
    ("name", "parameters"),
    [
        ("qwen3_moe", None),  # PEFT adds the experts and the routers by itself
        ("gpt_oss", [*STACKS, "router.weight"]),
        pytest.param("mixtral", None, marks=slow),
        pytest.param("olmoe", None, marks=slow),
        pytest.param("qwen3_next", None, marks=slow),
        pytest.param("qwen3_5_moe_text", STACKS, marks=slow),
        pytest.param("gemma4_text-experts", STACKS, marks=slow),
    ],
    ids=str,
)
def test_they_run_on_the_engine_and_train_on_the_kernels(both, name, parameters, monkeypatch):
    theirs, ours = both(name, target_parameters=parameters, lora_alpha=2, task_type="CAUSAL_LM")
    assert any(".experts." in key for key in state_of(ours))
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


def test_gpt_oss_has_its_biases_and_its_limit_on_the_engine(both):
    for model in (models := both("gpt_oss", **ON_EXPERTS)):
        torch.manual_seed(0)
        for block in model.get_base_model().model.layers:
            block.mlp.experts.get_base_layer().limit = 1.0
            for name, parameter in sorted(block.mlp.named_parameters()):
                if name.endswith("bias"):
                    parameter.data.normal_()
    check_on_the_engine(*models, PROMPTS[:1])


@slow
def test_named_adapters_each_have_their_own_experts(both, folder_of, tmp_path):
    theirs, ours = both("qwen3_moe", **ON_EXPERTS)
    ours.save_pretrained(tmp_path / "first")
    other = add_lora(stock(folder_of("qwen3_moe")), **ON_EXPERTS, lora_alpha=3)
    other.save_pretrained(tmp_path / "second")
    sources = {key: Source(str(tmp_path / key), {}) for key in ("first", "second")}
    model = add_named(load(folder_of("qwen3_moe"), quantize_experts=True), sources)
    for key, expected in (("first", theirs), ("second", other)):
        activate_adapter(model, key)
        check_on_the_engine(expected, model, PROMPTS[:1])


@slow
def test_they_train_under_autocast(both):
    theirs, ours = both("qwen3_moe", **ON_EXPERTS)
    expected = gradients(theirs, own_loss)
    for change in (nf4fuse.patch, nf4fuse.unpatch):
        change(ours)
        actual = gradients(ours, torch.autocast("cpu", torch.bfloat16)(own_loss))
        assert max(distance(actual[name], expected[name]) for name in expected) < 0.3


@slow
@pytest.mark.triton
def test_triton_replays_them_with_the_factors_of_the_moment(triton_device):
    problem = Extended(1, 32, N=32, experts=2, top_k=1)
    op, inputs, _ = parts = problem.parts(triton_device)
    program = backends.choose("triton", inputs["x"]).prepare([op], list(inputs), ["y"])
    for _ in range(2):
        y = torch.full_like(inputs["x"], torch.nan)
        program.run(tuple(inputs.values()), (y,))
        contract.assert_accurate(y[0], functools.partial(problem.exact, *parts))
        op.down.loras[0].up.mul_(-2)
