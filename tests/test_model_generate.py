"""A patched model's own `generate`: stock's results, from the engine where that can give them."""

import copy
import io
import logging
import string
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import nf4fuse
import tiny
from nf4fuse import FallbackWarning, patch, unpatch
from test_engine import LONG, LONGROPE
from tiny import MASK, TOKENS, add_lora, counting, transformers

PADDED = {"input_ids": TOKENS * MASK, "attention_mask": MASK}
SAMPLED = {"do_sample": True, "temperature": 1.3, "top_p": 0.9}
ENDS = {"eos_token_id": list(range(10, 25)), "pad_token_id": 3}  # so that rows end one by one


def outcome(model, **options):
    """The sequences, and the state in which the call leaves torch's generator."""
    torch.manual_seed(5)
    sequences = model.generate(**PADDED | {"max_new_tokens": 8} | options)
    return sequences.tolist(), torch.get_rng_state().tolist()


def check_on_the_engine(theirs, ours, **options):
    with counting() as calls:
        found = outcome(ours, **options)
    assert set(calls) - {"head"} == {"step"}  # a screened step may need the head apart
    assert found == outcome(theirs, **options)
    return found[0]


@pytest.fixture
def llamas(stock_and_patched):
    return stock_and_patched("llama")


@tiny.mostly_slow()
def test_every_family_gives_stocks_tokens_and_leaves_stocks_generator(stock_and_patched, name):
    pair = stock_and_patched(name)
    check_on_the_engine(*pair)
    check_on_the_engine(*pair, num_return_sequences=2, **SAMPLED, **ENDS)


class FavoursEven(transformers.LogitsProcessor):
    def __call__(self, input_ids, scores):
        scores[:, ::2] += 0.2 * (input_ids[:, -1:] % 7)  # in place, as many do
        return scores


class EndsAtMultiplesOfFive(transformers.StoppingCriteria):
    def __call__(self, input_ids, scores, **_):
        return input_ids[:, -1] % 5 == 0


SETTINGS = {
    "greedy rows that end": ENDS,
    "one token": {"max_new_tokens": 1},
    "max_length": {"max_new_tokens": None, "max_length": 13},
    "no mask": {"input_ids": TOKENS, "attention_mask": None},
    "a mask of bools": {"attention_mask": MASK.bool()},
    "the usual positions": {"position_ids": (MASK.cumsum(1) - 1).clamp(min=0)},
    "no cache": {"use_cache": False},
    "penalties": {"repetition_penalty": 1.7, "no_repeat_ngram_size": 1, "min_new_tokens": 3} | ENDS,
    "a processor": {"logits_processor": transformers.LogitsProcessorList([FavoursEven()])},
    "allowed tokens": {"prefix_allowed_tokens_fn": lambda row, ids: [row + 4, len(ids)]} | SAMPLED,
    "a criterion": {"stopping_criteria": [EndsAtMultiplesOfFive()], "max_new_tokens": 30},
    "a criterion and end tokens": {"stopping_criteria": [EndsAtMultiplesOfFive()]} | ENDS | SAMPLED,
    "more rows than a step has": {"num_return_sequences": 35} | SAMPLED | ENDS,
    "past a page's edge": {"input_ids": torch.tensor(LONG[1:2]), "attention_mask": None},
}


@pytest.mark.parametrize("settings", SETTINGS)
def test_settings_processors_and_criteria(llamas, settings):
    check_on_the_engine(*llamas, **SETTINGS[settings])


def test_a_finished_row_takes_no_more_steps(llamas, monkeypatch):
    from nf4fuse.engine.paged import engine

    sizes = []
    flatten = engine.flatten
    monkeypatch.setattr(engine, "flatten", lambda *a: sizes.append(len(a[0])) or flatten(*a))
    sequences = check_on_the_engine(*llamas, **SAMPLED, **ENDS)
    made = sum(token != ENDS["pad_token_id"] for row in sequences for token in row[8:])
    assert sum(sizes) == made < 2 * len(sizes)


def test_drafts_and_the_screen_save_steps_and_change_no_token(llamas):
    theirs, ours = map(tiny.looping, llamas)
    with counting() as calls:
        found = outcome(ours, max_new_tokens=150)
    assert found == outcome(theirs, max_new_tokens=150)
    assert 0 < calls.count("step") < 40


@pytest.mark.parametrize("options", [{}, SAMPLED], ids=["greedy", "sampled"])
def test_a_streamer_and_stop_strings(tmp_path, options):
    class Collects:
        def __init__(self):
            self.events = []

        def put(self, tokens):
            self.events.append(tokens.tolist())

        def end(self):
            self.events.append("end")

    folder = tiny.save_llama(tmp_path, vocab_size=tiny.BYTE_VOCABULARY)
    theirs, ours = (tiny.stock(folder) for _ in range(2))
    patch(ours)
    options = options | {"stop_strings": list(string.ascii_letters), "max_new_tokens": 90}
    options |= {"tokenizer": tiny.byte_tokenizer(), "eos_token_id": 2}
    streamers = Collects(), Collects()
    with counting() as calls:
        found = outcome(ours, streamer=streamers[0], **options)
    assert "step" in calls and len(found[0][0]) < 98
    assert found == outcome(theirs, streamer=streamers[1], **options)
    assert streamers[0].events == streamers[1].events


def test_peft_in_training_mode_with_checkpointing(llamas):
    theirs, ours = (add_lora(model, task_type="CAUSAL_LM") for model in llamas)
    ours.gradient_checkpointing_enable()
    ours.enable_input_require_grads()
    tuned = check_on_the_engine(theirs, ours.train(), **SAMPLED)
    with theirs.disable_adapter(), ours.disable_adapter():
        assert check_on_the_engine(theirs, ours, **SAMPLED) != tuned
    assert ours.training


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_under_autocast_it_is_at_least_as_exact_as_stock(stock_and_patched, tmp_path, dtype):
    def first_logits(model):
        seen = []
        keep = transformers.LogitsProcessorList([lambda _, x: seen.append(x) or x])
        outcome(model, logits_processor=keep, max_new_tokens=1)
        return seen[0]

    folder = tiny.save_llama(tmp_path, torch.bfloat16)
    quantization = tiny.nf4(bnb_4bit_compute_dtype=torch.bfloat16)
    theirs, ours = (tiny.stock(folder, quantization, dtype) for _ in range(2))
    patch(ours)
    exact = first_logits(tiny.stock(folder))
    with torch.autocast("cpu", torch.bfloat16):
        with counting() as calls:
            error = tiny.distance(first_logits(ours), exact)
            nf4fuse.score(ours, None, TOKENS)
        assert set(calls) == {"step"}
        limit = tiny.CLOSE if dtype is torch.float32 else tiny.distance(first_logits(theirs), exact)
    assert error < 1.2 * limit


def _cache():
    return {"past_key_values": transformers.DynamicCache()}


STOCK_LOOP = {
    "padding on the right": lambda: {"attention_mask": MASK.flip(1)},
    "holes": lambda: {"attention_mask": MASK.roll(2, 1)},
    "positions of its own": lambda: {"position_ids": 2 * torch.arange(8).expand(2, 8)},
    "its own cache": _cache,
    "gives is_causal": lambda: {"is_causal": False},
    "gives logits_to_keep": lambda: {"logits_to_keep": torch.tensor([0])},
    "a static cache": lambda: {"cache_implementation": "static"},
    "beams": lambda: {"num_beams": 2},
    "assisted": lambda: {
        "input_ids": TOKENS[:1],
        "attention_mask": None,
        "prompt_lookup_num_tokens": 2,
    },
    "gives inputs_embeds": lambda: {
        "input_ids": None,
        "inputs_embeds": torch.linspace(-1, 1, 1024).view(2, 8, 64),
    },
}


@pytest.mark.parametrize("reason", STOCK_LOOP)
def test_what_the_engine_cannot_do_takes_stocks_loop_and_says_why(llamas, caplog, reason):
    theirs, ours = llamas
    with caplog.at_level(logging.INFO, "nf4fuse.engine"), counting() as calls:
        found = outcome(ours, **STOCK_LOOP[reason]())
    assert "transformers' loop, as " in caplog.text and reason in caplog.text
    assert "block" in calls and "step" not in calls
    assert found == outcome(theirs, **STOCK_LOOP[reason]())


def test_a_dict_of_outputs_has_stocks_scores(llamas):
    options = PADDED | {"return_dict_in_generate": True, "output_scores": True, "max_new_tokens": 2}
    expected, found = (torch.stack(model.generate(**options).scores) for model in llamas)
    assert tiny.distance(found, expected) < tiny.CLOSE


@pytest.mark.filterwarnings("ignore:Position ids are not supported")
def test_prompt_tuning_is_not_skipped(llamas):
    peft = pytest.importorskip("peft", reason="needs peft: install nf4fuse[hf]")
    plain = outcome(llamas[1])
    found = []
    for model in llamas:
        torch.manual_seed(1)
        config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
        found.append(outcome(peft.get_peft_model(model, config).eval()))
    assert found[0] == found[1] != plain


def test_bad_ids_get_stocks_error(llamas):
    with pytest.raises(IndexError):
        outcome(llamas[1], input_ids=TOKENS + 90)


@pytest.mark.parametrize("options", [{}, SAMPLED | ENDS], ids=["greedy", "sampled"])
@pytest.mark.parametrize("name", ["llama", "bloom", "gemma3_text"])
def test_past_the_models_context_its_forward_goes_on(stock_and_patched, monkeypatch, name, options):
    monkeypatch.setattr("nf4fuse.engine.model._DEFAULT_CONTEXT", 10)
    theirs, ours = stock_and_patched(name)
    for model in (theirs, ours) if name != "bloom" else ():
        model.config.max_position_embeddings = 10
    with counting() as calls:
        found = outcome(ours, max_new_tokens=12, **options)
    assert calls[0] == "step" and "block" in calls
    assert found == outcome(theirs, max_new_tokens=12, **options)


def _negate_the_norm(model, _):
    model.get_base_model().model.norm.register_forward_hook(lambda _, x, y: -y)


def _replace_the_last_token(_, ids):
    ids[:, -1] = 7


IN_A_CALL = {
    "an adapter": lambda model, _: model.base_model.disable_adapter_layers(),
    "a hook": _negate_the_norm,
    "a weight's memory": lambda model, _: model.get_input_embeddings().weight.share_memory_(),
    "the last token": _replace_the_last_token,
}


@pytest.mark.parametrize("change", IN_A_CALL)
@pytest.mark.parametrize(("name", "options"), [("llama", SAMPLED | ENDS), ("mistral", {})])
def test_the_callers_code_may_change_things_in_a_call(stock_and_patched, name, options, change):
    """Mistral has by then given a page back, which is behind its window."""
    (batch,) = nf4fuse.pack([LONG[1] * 2, LONG[2]], 2)
    inputs = {"input_ids": batch.input_ids, "attention_mask": batch.attention_mask}

    def run(model):
        def criterion(ids, scores, **_):
            if ids.shape[1] == 254:
                IN_A_CALL[change](model, ids)
            return torch.zeros(len(ids), dtype=torch.bool)

        return outcome(model, stopping_criteria=[criterion], **inputs, **options)

    theirs, ours = map(add_lora, stock_and_patched(name))
    with counting() as calls:
        found = run(ours)
    assert calls[0] == "step" and ("block" in calls) == (change != "the last token")
    assert found == run(theirs)


@pytest.mark.parametrize(
    "processor",
    [lambda _, x: x + 2 * (x - x.flip(0)), lambda _, x: (x - x.mean()) / x.std(1, keepdim=True)],
    ids=["mixes rows", "fails on zeros"],
)
def test_the_callers_processor_sees_the_logits_of_finished_rows(llamas, processor):
    options = SAMPLED | ENDS | {"max_new_tokens": 20, "num_return_sequences": 2}
    sequences = check_on_the_engine(*llamas, logits_processor=[processor], **options)
    assert len({row[8:].count(ENDS["pad_token_id"]) for row in sequences}) > 1


def test_dynamic_rope_forgets_a_long_row_as_on_stock(tmp_path):
    rope = {"rope_type": "dynamic", "factor": 8.0}
    folder = tiny.save_llama(tmp_path, rope_parameters=rope, max_position_embeddings=32)
    theirs, ours = (tiny.stock(folder) for _ in range(2))
    patch(ours)
    for length in (90, 5, 40, 28):
        inputs = {"input_ids": torch.tensor([LONG[1][:length]]), "attention_mask": None}
        assert outcome(ours, **inputs) == outcome(theirs, **inputs)


@pytest.mark.parametrize(
    ("lengths", "is_ours"), [((5, 20), True), ((40, 60), True), ((5, 40), False), ((30, 30), False)]
)
def test_longrope_has_one_table_for_a_whole_batch(tmp_path, lengths, is_ours):
    changes = {"rope_parameters": LONGROPE, "original_max_position_embeddings": 32}
    folder = tiny.save_model(tmp_path, "phi3", **changes)
    theirs, ours = (tiny.stock(folder) for _ in range(2))
    patch(ours)
    (batch,) = nf4fuse.pack([LONG[1][:length] for length in lengths], 2)
    inputs = {"input_ids": batch.input_ids, "attention_mask": batch.attention_mask}
    with counting() as calls:
        found = outcome(ours, **inputs)
    assert ("step" in calls) == is_ours
    assert found == outcome(theirs, **inputs)


def test_rows_that_outgrow_their_pool_get_a_larger_one_or_an_error(llamas, monkeypatch):
    theirs, ours = llamas
    page = 2 * 2 * 128 * 32 * 4  # layers, keys and values, tokens, width, bytes
    monkeypatch.setattr("nf4fuse.resources.free_memory", lambda *_: 5 * page)
    monkeypatch.setattr("nf4fuse.engine.paged.step_memory.StepMemory.estimate", lambda *_: 0)
    inputs = {"input_ids": torch.tensor([LONG[1], LONG[2][:126]]), "attention_mask": None}
    check_on_the_engine(theirs, ours, **inputs, **SAMPLED)
    with pytest.raises(torch.OutOfMemoryError, match=f"4 rows need {8 * page} bytes of cache"):
        outcome(ours, num_return_sequences=2, **inputs, **SAMPLED)


@pytest.mark.parametrize("fault", [KeyboardInterrupt, ZeroDivisionError])
def test_an_error_in_a_processor_leaves_the_model_usable(llamas, fault):
    def failing(ids, scores):
        if ids.shape[1] == 10:
            raise fault
        return scores

    with pytest.raises(fault):
        outcome(llamas[1], logits_processor=transformers.LogitsProcessorList([failing]))
    check_on_the_engine(*llamas)


def test_a_processor_may_call_the_model(llamas):
    def nested(model):
        def processor(ids, scores):
            best = model.generate(ids[:, -2:], max_new_tokens=1)[:, -1:]
            return scores.scatter_add(1, best, torch.ones_like(scores))

        return outcome(model, logits_processor=transformers.LogitsProcessorList([processor]))

    assert nested(llamas[1]) == nested(llamas[0])


def test_threads_get_their_solo_tokens(llamas):
    def run(length):
        return llamas[1].generate(torch.tensor([LONG[3][:length]]), max_new_tokens=20).tolist()

    lengths = [3, 50, 120, 129]
    expected = list(map(run, lengths))
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run, lengths * 8)) == expected * 8


def test_the_user_hears_once_that_a_fused_model_left_the_engine(llamas):
    theirs, ours = llamas
    for model in llamas:
        model.model.norm.register_forward_hook(lambda _, x, y: -y)
    with tiny.fallbacks() as messages:
        assert outcome(ours) == outcome(ours) == outcome(theirs)
        nf4fuse.score(ours, None, TOKENS)
    (message,) = messages
    assert message.endswith("not on its engine: model.norm has a hook")


def test_active_dropout_stays_active(llamas):
    ours = add_lora(llamas[1], ["up_proj"], lora_dropout=0.5, lora_alpha=400).train()
    with pytest.warns(FallbackWarning, match="is training with dropout"):
        dropped = outcome(ours)
    assert dropped == outcome(ours) != outcome(ours.eval())


def test_copies_pickles_saved_files_and_unpatch(llamas, tmp_path):
    theirs, ours = llamas
    check_on_the_engine(theirs, ours)
    torch.save(ours, file := io.BytesIO())
    file.seek(0)
    for copied in (copy.deepcopy(ours), torch.load(file, weights_only=False)):
        check_on_the_engine(theirs, copied)
    for name, model in (("theirs", theirs), ("ours", ours)):
        model.save_pretrained(tmp_path / name)
    for path in (tmp_path / "theirs").iterdir():
        assert (tmp_path / "ours" / path.name).read_bytes() == path.read_bytes()
    unpatch(ours)
    assert type(ours) is type(theirs) and not [key for key in vars(ours) if "nf4fuse" in key]


@pytest.mark.parametrize("precision", ["no", "bf16"])
def test_in_and_after_a_trainer(llamas, precision, monkeypatch):
    """What TRL's trainers do to a model, by the functions that they call."""
    from accelerate import Accelerator

    utils = pytest.importorskip("trl.trainer.utils", reason="needs trl: install nf4fuse[dev]")
    theirs, ours = llamas
    ours.gradient_checkpointing_enable()
    ours.enable_input_require_grads()
    utils.add_fused_lm_head(ours)
    check_on_the_engine(theirs, ours)
    accelerator = Accelerator(cpu=True, mixed_precision=precision)
    accelerator.prepare_model(ours, device_placement=False)
    check_on_the_engine(theirs, ours)
    check_on_the_engine(theirs, accelerator.unwrap_model(ours, keep_fp32_wrapper=False))


def test_another_forward_is_not_skipped(llamas):
    def negated(model):
        forward = model.forward

        def wrapper(*args, **kwargs):
            output = forward(*args, **kwargs)
            output.logits.neg_()
            return output

        wrapper.__wrapped__ = forward
        model.forward = wrapper
        return model

    theirs, ours = map(negated, llamas)
    with pytest.warns(FallbackWarning, match="the model has a forward of its own"):
        assert outcome(ours) == outcome(theirs)


def test_the_quick_draw_is_torchs(monkeypatch):
    from nf4fuse.hf.patching import multinomial

    def drawn(draw, probabilities):
        torch.manual_seed(1)
        return [draw(probabilities).tolist() for _ in range(20)], torch.get_rng_state().tolist()

    wide = (3 * torch.randn(5, 50_001, generator=torch.manual_seed(0))).softmax(1)
    cases = wide, wide * (wide > 1e-3), wide[:, :1]
    expected = [drawn(lambda p: torch.multinomial(p, 1)[:, 0], each) for each in cases]
    with pytest.raises(RuntimeError, match="probability tensor contains"):
        multinomial.draw(wide * torch.nan)
    assert multinomial._is_torchs_way()
    monkeypatch.delattr(torch, "multinomial")
    assert [drawn(multinomial.draw, each) for each in cases] == expected
