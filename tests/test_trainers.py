"""`patch(trainer)` on the real trainers, against the same ones unpatched."""

import copy
import functools
import importlib
import json
import os
import subprocess
import sys
import textwrap
import weakref
from unittest import mock

import pytest
import torch

import nf4fuse
import tiny
from nf4fuse import FallbackWarning
from nf4fuse.training.fused import FusedModel
from tiny import transformers

peft = pytest.importorskip("peft", reason="needs peft: install nf4fuse[hf]")
trl = pytest.importorskip("trl", reason="needs trl: install nf4fuse[dev]")
datasets = pytest.importorskip("datasets", reason="needs trl: install nf4fuse[dev]")

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
PROMPTS = ["Two and two", "The sky is", "Hi", "A longer question than those"]
ANSWERS = [" make four.", " blue", ", you", " has no answer at all"]
ROWS = {
    "SFT": {"prompt": PROMPTS, "completion": ANSWERS},
    "DPO": {"prompt": PROMPTS, "chosen": ANSWERS, "rejected": ANSWERS[::-1]},
    "KTO": {"prompt": PROMPTS, "completion": ANSWERS, "label": [True, False, True, False]},
    "GRPO": {"prompt": PROMPTS},
    "RLOO": {"prompt": PROMPTS},
}
SAMPLING = {"num_generations": 2, "max_completion_length": 5, "temperature": 0.8, "beta": 0.1}
TIMES = ("runtime", "per_second", "time", "flos", "profiling")


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    @functools.cache
    def save(name):
        tiny.skip_if_old(name)
        folder = tmp_path_factory.mktemp(name)
        settings = {"vocab_size": tiny.BYTE_VOCABULARY, "router_aux_loss_coef": 0.5}
        return tiny.save_model(folder, name, **settings)

    return save


def byte_tokenizer():
    tokenizer = tiny.byte_tokenizer()
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer


def reward(completion_ids, **_):
    return [float(sum(ids) % 7) for ids in completion_ids]


@pytest.fixture
def make(folder_of, tmp_path):
    """Gives a stock trainer: one of TRL's by its name, or with "" transformers' own."""

    def trainer(name, family="llama", lora=None, kind=None, given=None, model=None, **settings):
        model = model or tiny.with_nf4_experts(tiny.stock(folder_of(family)))
        targets = ["query_key_value"] if family == "bloom" else ["q_proj", "v_proj", "o_proj"]
        model = tiny.add_lora(model, targets, **{"task_type": "CAUSAL_LM"} | (lora or {}))
        common = {"output_dir": tmp_path, "max_steps": 3, "per_device_train_batch_size": 2}
        common |= {"learning_rate": 1e-2, "logging_steps": 1, "bf16": False, "use_cpu": True}
        common |= {"save_strategy": "no", "report_to": [], "disable_tqdm": True, "optim": "sgd"}
        given = {"model": model, "processing_class": byte_tokenizer()} | (given or {})
        if not name:
            texts = map("".join, zip(PROMPTS, ANSWERS, strict=True))
            rows = [
                {"input_ids": ids, "labels": ids} for ids in byte_tokenizer()([*texts]).input_ids
            ]
            given["data_collator"] = transformers.DataCollatorForSeq2Seq(byte_tokenizer())
            args = transformers.TrainingArguments(**common | settings)
            return (kind or transformers.Trainer)(
                args=args, train_dataset=rows, eval_dataset=rows, **given
            )
        if name in ("GRPO", "RLOO"):
            settings, given["reward_funcs"] = SAMPLING | settings, reward
        rows = datasets.Dataset.from_dict(ROWS[name])
        args = getattr(trl, f"{name}Config")(**common | settings)
        return getattr(trl, f"{name}Trainer")(
            args=args, train_dataset=rows, eval_dataset=rows, **given
        )

    return trainer


def trained(trainer, **options):
    """What it logs, and how far each trained value has moved."""
    parameters = [each for each in trainer.model.parameters() if each.requires_grad]
    before = torch.nn.utils.parameters_to_vector(parameters)
    trainer.train(**options)
    logs = [
        {name: value for name, value in entry.items() if not any(word in name for word in TIMES)}
        for entry in trainer.state.log_history
    ]
    return logs, torch.nn.utils.parameters_to_vector(parameters) - before


def flat_passes():
    return mock.patch.object(FusedModel, "score", autospec=True, side_effect=FusedModel.score)


def assert_alike(actual, expected, limit=2e-3):
    assert len(actual[0]) == len(expected[0])
    for ours, stock in zip(actual[0], expected[0], strict=True):
        assert ours == pytest.approx(stock, rel=limit, abs=limit, nan_ok=True)
    assert tiny.distance(actual[1], expected[1]) < 2 * limit


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("", {"gradient_accumulation_steps": 2, "eval_strategy": "steps"}),
        ("SFT", {"gradient_accumulation_steps": 2, "eval_strategy": "steps"}),
        ("SFT", {"packing": True, "max_length": 64, "loss_type": "dft"}),
        ("SFT", {"gradient_checkpointing_kwargs": {"use_reentrant": True}}),
        ("SFT", {"family": "mixtral", "router_aux_loss_coef": 0.3}),
        ("SFT", {"family": "gpt_oss", "router_aux_loss_coef": 0.3}),
        ("SFT", {"family": "gemma4_unified_text", "packing": True, "max_length": 64}),
        ("DPO", {"family": "qwen3_5_text"}),
        ("DPO", {}),
        ("DPO", {"use_weighting": True, "learning_rate": 100.0}),
        ("DPO", {"family": "mixtral", "router_aux_loss_coef": 0.3}),
        ("KTO", {}),
        ("GRPO", {"entropy_coef": 0.5}),
        ("RLOO", {}),
    ],
    ids=str,
)
def test_losses_metrics_and_weights_are_stocks(make, name, settings):
    expected = trained(make(name, **settings))
    report = nf4fuse.patch(trainer := make(name, **settings), strict=True)
    assert report.losses == ("model",) and "the loss of model" in str(report)
    with flat_passes() as passes:
        assert_alike(trained(trainer), expected)
    assert passes.call_count >= 1 + 3 + 3 * ("eval_strategy" in settings)
    assert ("aux_loss" in expected[0][0]) == ("router_aux_loss_coef" in settings)


@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_next"])
def test_a_recurrent_model_trains_on_packed_rows_as_on_padded_ones(make, family):
    """Stock itself cannot keep the documents of a row apart."""
    expected = trained(make("SFT", family))
    nf4fuse.patch(trainer := make("SFT", family, padding_free=True, max_length=None), strict=True)
    with flat_passes() as passes:
        assert_alike(trained(trainer), expected, 5e-3)
    assert passes.call_args.args[1].is_packed


def test_a_mixture_keeps_its_own_auxiliary_loss(make):
    def run(patches, routes):
        trainer = make("", "mixtral")
        trainer.model.config.output_router_logits = routes
        assert not patches or nf4fuse.patch(trainer).losses
        return trained(trainer)

    assert_alike(actual := run(True, True), run(False, True))
    assert actual[0][0]["loss"] > 0.5 + run(True, False)[0][0]["loss"]


@pytest.mark.parametrize("name", ["", "SFT", "GRPO"])
def test_under_accelerates_autocast(make, name):
    expected = trained(make(name, bf16=True))
    nf4fuse.patch(trainer := make(name, bf16=True), strict=True)
    with flat_passes() as passes:
        logs, _ = trained(trainer)
    assert passes.call_count >= 4
    assert logs[0]["loss"] == pytest.approx(expected[0][0]["loss"], abs=0.02)


def test_a_lora_without_a_task_type_stays_fused_after_training_under_autocast(make):
    nf4fuse.patch(trainer := make("SFT", lora={"task_type": None}, bf16=True), strict=True)
    with flat_passes() as passes:
        trained(trainer)
    assert type(trainer.model) is peft.PeftModel and passes.call_count >= 4
    assert nf4fuse.patch(trainer).losses == ("model",)


@pytest.mark.parametrize("name", ["", "SFT", "DPO", "GRPO"])
def test_pefts_recipe_of_bfloat16_layers_in_a_float32_model(make, folder_of, name):
    def recipe(bf16):
        quantization = tiny.nf4(bnb_4bit_compute_dtype=torch.bfloat16)
        model = tiny.stock(folder_of("llama"), quantization, torch.bfloat16)
        model = peft.prepare_model_for_kbit_training(model)
        # One long step, since TRL's adapters of bfloat16 would round a short one.
        return make(name, model=model, bf16=bf16, max_steps=1, learning_rate=10.0)

    expected = trained(recipe(bf16=True))
    nf4fuse.patch(trainer := recipe(bf16=True), strict=True)
    with flat_passes() as passes:
        actual = trained(trainer)
    assert passes.call_count >= 2
    assert actual[0][0]["loss"] == pytest.approx(expected[0][0]["loss"], abs=0.02)
    assert name == "GRPO" or tiny.distance(actual[1], expected[1]) < 0.05  # its samples may differ
    report = nf4fuse.patch(recipe(bf16=False))
    assert "computes in torch.bfloat16" in report.skipped["the loss of model"]


def test_a_float16_model_under_bfloat16_autocast_is_reported(make, folder_of):
    quantization = tiny.nf4(bnb_4bit_compute_dtype=torch.float16)
    model = tiny.stock(folder_of("llama"), quantization, torch.float16)
    report = nf4fuse.patch(make("SFT", model=model, bf16=True))
    assert "under autocast to torch.bfloat16" in report.skipped["the loss of model"]


def test_dpo_starts_with_exactly_its_references_values(make):
    trainer = make("DPO", lora={"init_lora_weights": True}, bf16=True)
    nf4fuse.patch(trainer)
    first = trained(trainer)[0][0]
    assert first["rewards/chosen"] == first["rewards/rejected"] == 0


def test_a_reference_model_is_patched_too(make, folder_of):
    trainer = make("DPO", given={"ref_model": tiny.stock(folder_of("llama"))})
    expected = trained(make("DPO", given={"ref_model": tiny.stock(folder_of("llama"))}))
    report = nf4fuse.patch(trainer, strict=True)
    assert report.losses == ("model", "ref_model") and "ref_model.model.layers.0" in report.blocks
    assert_alike(trained(trainer), expected)
    nf4fuse.unpatch(trainer)
    with flat_passes() as passes:
        trainer.train()
    assert not passes.called
    assert trainer.ref_model.forward.__func__.__code__.co_name == "_fused_forward"


def test_resuming_repeats_the_dropout_and_the_adapter_loads_without_us(make, folder_of, tmp_path):
    settings = {
        "lora": {"lora_dropout": 0.2},
        "max_steps": 4,
        "save_strategy": "steps",
        "save_steps": 2,
    }
    nf4fuse.patch(whole := make("SFT", **settings), strict=True)
    logs, weights = trained(whole)
    nf4fuse.patch(resumed := make("SFT", **settings), strict=True)
    later, same = trained(resumed, resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert [each["loss"] for each in later[:4]] == [each["loss"] for each in logs[:4]]
    assert torch.equal(same, weights)
    stock = peft.PeftModel.from_pretrained(
        tiny.stock(folder_of("llama")), tmp_path / "checkpoint-4"
    )
    assert tiny.distance(tiny.logits(stock), tiny.logits(whole.model.eval())) < tiny.CLOSE


class Squaring(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, **_):
        return model(**inputs).logits.square().mean()


def from_logits(outputs, labels, **_):
    return outputs.logits.square().mean()


@pytest.mark.parametrize(
    ("name", "settings", "cause"),
    [
        ("", {"kind": Squaring}, "loss of its own"),
        ("", {"given": {"compute_loss_func": from_logits}}, "loss of its own"),
        ("SFT", {"given": {"compute_loss_func": from_logits}}, "loss of its own"),
        ("", {"label_smoothing_factor": 0.1}, "label smoothing"),
        ("SFT", {"lora": {"use_dora": True}}, "no plain LoRA"),
    ],
)
def test_what_needs_logits_keeps_them_and_the_report_says_so(make, name, settings, cause):
    expected = trained(make(name, **settings))
    trainer = make(name, **settings)
    kinds = list(map(type, trainer.model.modules()))
    with pytest.raises(ValueError, match=cause):
        nf4fuse.patch(trainer, strict=True)
    assert list(map(type, trainer.model.modules())) == kinds
    report = nf4fuse.patch(trainer)
    assert report.linears and not report.losses and cause in report.skipped["the loss of model"]
    assert_alike(trained(trainer), expected)


@pytest.mark.parametrize("name", ["", "SFT"])
def test_evaluation_and_other_callers_get_whole_logits(make, name):
    def metrics(prediction):
        return {"mean": prediction.predictions[:, 0].mean()}

    stock, ours = (make(name, given={"compute_metrics": metrics}) for _ in range(2))
    nf4fuse.patch(ours)
    nf4fuse.patch(ours)
    assert ours.evaluate()["eval_mean"] == pytest.approx(stock.evaluate()["eval_mean"], abs=1e-4)
    for model in (ours.model, copy.deepcopy(ours.model)):
        assert model(tiny.TOKENS, labels=tiny.TOKENS).logits.shape == (2, 8, tiny.BYTE_VOCABULARY)
    with tiny.counting() as calls:
        nf4fuse.score(ours.model, None, tiny.TOKENS.tolist())
    assert calls == ["step"]


def test_a_trl_that_computes_something_else_is_noticed(make, monkeypatch):
    function = importlib.import_module("trl.trainer.utils")._ChunkedLogProbFunction
    apply = function.apply
    monkeypatch.setattr(function, "apply", lambda x, *others: apply(30 * x, *others))
    expected = trained(make("SFT"))
    nf4fuse.patch(trainer := make("SFT"), strict=True)
    with tiny.fallbacks() as messages:
        assert_alike(trained(trainer), expected)
    assert len(messages) == 1 and "from the model's own" in messages[0]


def test_an_unknown_trl_is_reported(make, monkeypatch):
    trainer = make("SFT")
    monkeypatch.setattr("nf4fuse.training.trainers._TRL_SETTINGS", ("a setting that it lacks",))
    assert "version of TRL" in nf4fuse.patch(trainer).skipped["the loss of model"]


def test_an_unknown_argument_goes_to_trl(make):
    nf4fuse.patch(trainer := make("SFT"))
    inputs = {"input_ids": tiny.TOKENS, "labels": tiny.TOKENS, "fused_lm_head": True}
    with pytest.warns(FallbackWarning, match="gives score_ids"):
        output = trainer.model(**inputs, score_ids=tiny.TOKENS[..., None])
    assert torch.allclose(
        output.score_log_probs[..., 0], trainer.model(**inputs).log_probs, atol=1e-5
    )


def test_packed_rows_stay_stocks_where_its_documents_see_each_other(make):
    """Bloom takes no positions. A first batch that is not packed says nothing of that."""
    stock, ours = make("SFT", "bloom"), make("SFT", "bloom")
    nf4fuse.patch(ours)
    inputs = {"input_ids": tiny.TOKENS, "labels": tiny.TOKENS, "fused_lm_head": True}
    ours.model(**inputs)
    inputs["position_ids"] = torch.arange(8)[None] % 4
    with pytest.warns(FallbackWarning, match="packed"):
        assert tiny.distance(ours.model(**inputs).log_probs, stock.model(**inputs).log_probs) < 1e-4


def test_a_batch_with_no_label_gives_zeros(make):
    nf4fuse.patch(trainer := make("SFT"))
    inputs = {"input_ids": tiny.TOKENS, "attention_mask": torch.ones_like(tiny.TOKENS)}
    loss = trainer.compute_loss(trainer.model, inputs | {"labels": torch.full((2, 8), -100)})
    loss.backward()
    assert loss == 0
    assert not any(each.grad.any() for each in trainer.model.parameters() if each.requires_grad)


ON_TWO_RANKS = """
    import json, sys, datasets, torch, trl, nf4fuse, tiny
    from test_trainers import ROWS, byte_tokenizer, flat_passes, trained

    for patches in (False, True):
        model = tiny.add_lora(tiny.stock(sys.argv[1]), task_type="CAUSAL_LM")
        args = trl.SFTConfig(
            sys.argv[2], max_steps=3, per_device_train_batch_size=1, learning_rate=0.1, optim="sgd",
            logging_steps=1, bf16=False, use_cpu=True, ddp_backend="gloo", save_strategy="no",
            report_to=[], ddp_find_unused_parameters=False,
        )
        rows = datasets.Dataset.from_dict(ROWS["SFT"])
        trainer = trl.SFTTrainer(model, args, train_dataset=rows, processing_class=byte_tokenizer())
        assert not patches or nf4fuse.patch(trainer, strict=True).losses
        with flat_passes() as passes:
            logs, weights = trained(trainer)
        assert passes.called == patches
        assert type(trainer.model_wrapped).__name__ == "DistributedDataParallel"
        with open(f"{sys.argv[2]}/{patches}{args.process_index}.json", "w") as file:
            json.dump([logs, weights.tolist()], file)
"""


@pytest.mark.slow
def test_ddp_under_torchrun(folder_of, tmp_path):
    (script := tmp_path / "train.py").write_text(textwrap.dedent(ON_TWO_RANKS))
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run(
        [*launcher, script, folder_of("llama"), tmp_path], env=environment, check=True, timeout=300
    )
    stock, first, second = (
        json.loads((tmp_path / f"{name}.json").read_text()) for name in ("False0", "True0", "True1")
    )
    assert first[1] == second[1]
    assert_alike(*((logs, torch.tensor(weights)) for logs, weights in (first, stock)))


def smoothed(logits, labels, **_):
    return torch.nn.functional.cross_entropy(logits[:, :-1].mT, labels[:, 1:], label_smoothing=0.01)


def with_z_loss(_, __, output):
    output["loss"] = output.loss + output.logits.square().mean()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda model: setattr(model.get_base_model(), "loss_function", smoothed), "loss_function"),
        (lambda model: model.register_forward_hook(with_z_loss), "has a hook"),
    ],
)
def test_what_reads_logits_after_the_first_batch_gets_them(make, change, cause):
    stock, ours = make(""), make("")
    nf4fuse.patch(ours)
    ours.evaluate()
    change(stock.model), change(ours.model)
    expected = stock.evaluate()["eval_loss"]
    with pytest.warns(FallbackWarning, match=cause):
        assert ours.evaluate()["eval_loss"] == pytest.approx(expected, abs=1e-4)


def test_packed_rows_stay_stocks_beside_a_cache(make):
    def packed(use_cache):
        trainer = make("", use_cache=use_cache, bf16=True)
        trainer.data_collator = transformers.DataCollatorWithFlattening()
        nf4fuse.patch(trainer)
        with tiny.fallbacks() as messages, flat_passes() as passes:
            trainer.train()
        return passes.called, ["see each other" in message for message in messages]

    assert packed(use_cache=False) == (True, [])
    assert packed(use_cache=True) == (False, [True])


def test_a_slightly_other_loss_is_noticed_in_bfloat16_too(make, monkeypatch):
    function = importlib.import_module("trl.trainer.utils")._ChunkedLogProbFunction
    apply = function.apply

    def scaled(*arguments):
        logprobs, *others = apply(*arguments)
        return 1.04 * logprobs, *others

    monkeypatch.setattr(function, "apply", scaled)
    nf4fuse.patch(trainer := make("SFT", bf16=True, per_device_train_batch_size=4))
    with pytest.warns(FallbackWarning, match="our loss is"):
        trainer.train()


def test_a_patched_trainer_is_freed_at_once_and_can_be_unpatched(make):
    nf4fuse.patch(trainer := make(""))
    nf4fuse.patch(other := make(""))
    nf4fuse.unpatch(other)
    assert "compute_loss" in vars(trainer) and "compute_loss" not in vars(other)
    reference = weakref.ref(trainer)
    del trainer
    assert reference() is None
