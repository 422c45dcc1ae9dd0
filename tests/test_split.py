"""`load(tensor_parallel=N)` on real ranks, against the whole model."""

import contextlib
import copy
import functools
import os
import shutil
from unittest import mock

import pytest
import torch

import nf4fuse
import tiny
from nf4fuse.backends import cpu, ground
from nf4fuse.backends.step import DirectStep
from nf4fuse.cli import memory
from nf4fuse.distributed.group import Group
from nf4fuse.engine.model import Model
from ranks import Ranks
from solo import PROMPTS

REFUSED = ("mixtral", "qwen3_moe", "olmoe", "olmo2", "olmo3")
REFUSED += tuple(name for name in tiny.CONFIGS if name.startswith(tiny.NEWEST))
SHAPES = {  # the family, the ranks, and changes to its config
    "uneven heads": ("llama", 2, {"hidden_size": 192, "num_attention_heads": 6}, 3),
    "one kv head": ("llama", 3, {"hidden_size": 128}, 1),
    "fewer kv heads than ranks": ("phi3", 3, {"hidden_size": 128}, 2),
    "Falcon's one kv head": ("falcon", 3, {"hidden_size": 128}, None),
    "Falcon's groups": ("falcon-new-alibi", 3, {"hidden_size": 128}, None),
    "BLOOM with 6 heads": ("bloom", 3, {}, None),
}


@pytest.fixture(scope="module")
def ranks():
    started = []

    @functools.cache
    def of(count):
        started.append(Ranks(count))
        return started[-1]

    yield of
    for each in started:
        each.close()


def split(folder, size=None, **options):
    size = size or int(os.environ["WORLD_SIZE"])
    return nf4fuse.load(folder, tensor_parallel=size, **{"device_map": "cpu"} | options)


def answers(folder, size=None, backend="", prompts=PROMPTS, **options):
    model = split(folder, size, **options)
    with tiny.on_backend(backend):
        scores = nf4fuse.score(model, None, prompts)
        made = nf4fuse.generate(model, None, prompts, max_new_tokens=4)
    return [x for each in scores for x in each.logprobs], [each.tokens for each in made]


def check(ranks, folder, size=None, **options):
    first, *others = ranks.call(answers, folder, size, **options)
    assert all(other == first for other in others)
    logprobs, tokens = answers(folder, 1, **options)
    assert first[0] == pytest.approx(logprobs, abs=2e-2)
    assert tiny.distance(torch.tensor(first[0]), torch.tensor(logprobs)) < 2e-4
    assert first[1] == tokens


def save(folder, name="llama", **changes):
    tiny.skip_if_old(name)
    return tiny.save_model(folder, name, **changes)


@tiny.mostly_slow([name for name in tiny.CONFIGS if name not in REFUSED])
def test_a_family_on_two_ranks(ranks, tmp_path, name):
    check(ranks(2), save(tmp_path, name))


@pytest.mark.parametrize("shape", SHAPES)
def test_heads_that_do_not_divide(ranks, tmp_path, shape):
    name, count, changes, kv_heads = SHAPES[shape]
    changes = changes | ({"num_key_value_heads": kv_heads} if kv_heads else {})
    check(ranks(count), save(tmp_path, name, **changes))


@pytest.mark.filterwarnings("ignore:part of the model runs stock code")  # one layer is dense
@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize("is_stored", [True, False])
def test_nested_scales_and_an_adapter(ranks, tmp_path, count, is_stored):
    nested = tiny.nf4(bnb_4bit_use_double_quant=True, llm_int8_skip_modules=["dense_h_to_4h"])
    stock = tiny.stock(folder := save(tmp_path / "floats", "bloom"), nested)
    options = {"adapter": tmp_path / "lora", "quantization_config": nested}
    if is_stored:
        stock.save_pretrained(folder := tmp_path / "nf4")
        del options["quantization_config"]
    tiny.add_lora(stock).save_pretrained(tmp_path / "lora")
    check(ranks(count), folder, **options)


def test_the_reference_back_end(ranks, tmp_path):
    check(ranks(2), save(tmp_path, "gemma2"), backend="reference")


@pytest.mark.triton
@pytest.mark.slow
def test_the_triton_kernels(ranks, tmp_path, triton_device):
    folder = save(tmp_path, "qwen2")
    tiny.add_lora(tiny.stock(folder), ["o_proj", "q_proj"]).save_pretrained(tmp_path / "lora")
    options = {"device_map": triton_device, "adapter": tmp_path / "lora"}
    check(ranks(2), folder, backend="triton", prompts=PROMPTS[:2], **options)


def test_16_bits_are_as_close_as_on_one_rank(ranks, tmp_path):
    folder = save(tmp_path, dtype=torch.bfloat16)
    exact = torch.tensor(answers(folder, 1, dtype=torch.float32)[0])
    whole, own = (
        torch.tensor(x[0]) for x in (answers(folder, 1), ranks(2).call(answers, folder)[0])
    )
    assert tiny.distance(own, exact) < 1.5 * tiny.distance(whole, exact)


@pytest.mark.slow
def test_a_trained_model(ranks, real_model):
    text = [[504, 3575, 282, 4649, 314, 7042, 30, 657, 314, 260, 3995, 2240] * 4]
    options = {"dtype": torch.float32, "prompts": text}
    whole, own = answers(real_model, 1, **options), ranks(2).call(answers, real_model, **options)[0]
    errors = torch.tensor(own[0]) - torch.tensor(whole[0])
    assert errors.square().mean().sqrt() <= 2e-3 and errors.abs().max() <= 2e-2
    assert own[1] == whole[1]


def in_batches_and_alone(folder):
    model, prompts = split(folder), [[7] * 150 + prompt for prompt in PROMPTS]
    run = functools.partial(nf4fuse.generate, model, None, prompts, max_new_tokens=24)
    shortcuts = run(), nf4fuse.score(model, None, prompts)  # with prefixes, drafts and the screen
    alone = [nf4fuse.score(model, None, [prompt])[0] for prompt in prompts]
    return shortcuts, (run(micro_batch_size=1, draft_tokens=0), alone)


def test_a_rows_bits_do_not_depend_on_its_batch(ranks, tmp_path):
    together, alone = ranks(3).call(in_batches_and_alone, folder := save(tmp_path, "bloom"))[1]
    assert together == alone
    prompts = [each.tokens for each in alone[1]]
    assert alone[0] == nf4fuse.generate(split(folder, 1), None, prompts, max_new_tokens=24)


def sizes_and_traffic(folder):
    from nf4fuse.engine.paged.compiling import borrow

    model = split(folder)
    scales = [p.quant_state.absmax for p in model.parameters() if hasattr(p, "quant_state")]
    weights = sum(tensor.untyped_storage().nbytes() for tensor in scales)
    weights += sum(parameter.nbytes for parameter in model.parameters())
    with mock.patch.object(Group, "_swap", autospec=True, side_effect=Group._swap) as collective:
        nf4fuse.generate(model, None, [[5, 6, 7]], max_new_tokens=3, draft_tokens=0)
    calls = [(call.args[1].numel(), call.args[1].dtype) for call in collective.call_args_list]
    return (weights, borrow(Model(model)).compiled.layout.page_bytes), calls


def test_a_rank_holds_its_share_and_adds_up_twice_a_block(ranks, tmp_path):
    folder = save(tmp_path, hidden_size=128, dtype=torch.bfloat16)
    empty = memory.empty_model(tiny.config("llama", hidden_size=128), torch.bfloat16)
    for sizes, calls in ranks(2).call(sizes_and_traffic, folder):
        assert sizes == memory.needed(empty, 128, 2)
        assert calls == [(3 * 128, torch.float32)] * 2 + [(128, torch.float32)] * 10


def echo(sizes):
    group = Group(2)
    return [group.gather("é"[: group.rank] + "x" * size) for size in sizes]


def test_messages_on_both_sides_of_a_frames_edge(ranks):
    sizes = [0, *range(2030, 2045), *range(4076, 4090), 10**5]
    assert ranks(2).call(echo, sizes) == [[["x" * n, "é" + "x" * n] for n in sizes]] * 2


def unread(folders, **options):
    """Each rank takes its own folder."""
    with mock.patch("transformers.PreTrainedModel._load_pretrained_model", side_effect=OSError):
        split(folders[int(os.environ["RANK"]) % len(folders)], **options)


def check_refusal(outcomes, message, kind=ValueError):
    for outcome in outcomes:
        assert type(outcome) is kind and message in str(outcome), outcome


@pytest.mark.parametrize(
    ("name", "changes", "options", "message"),
    [
        ("mixtral", {}, {}, "model.layers.0.mlp is a mixture of experts"),
        ("olmo2", {}, {}, "self_attn has a norm across all heads"),
        ("opt", {"ffn_dim": 64}, {}, "is a OPTForCausalLM, of none of the fused families"),
        ("llama", {"intermediate_size": 100}, {}, "mlp is 100 wide"),
        ("llama", {"head_dim": 8}, {}, "has 4 heads of 8 and 2 kv heads, which make no 2 shares"),
        ("llama", {"hidden_size": 80, "head_dim": 16}, {}, "q_proj has rows of 80"),
        ("llama", {"hidden_act": "relu"}, {}, "act_fn is a ReLU"),
        ("llama", {}, {"size": 3}, "tensor_parallel must divide the count of ranks, which is 2"),
        ("llama", {}, {"quantize": False}, "got quantize=False"),
        ("llama", {}, {"device_map": "auto"}, "needs one device a rank, got 'auto'"),
        ("llama", {}, {"quantization_config": {"load_in_4bit": True}}, "needs NF4, got fp4"),
    ],
)
def test_a_refusal_comes_before_the_weights(ranks, tmp_path, name, changes, options, message):
    check_refusal(ranks(2).outcomes(unread, [save(tmp_path, name, **changes)], **options), message)


def test_ranks_must_have_equal_files(ranks, tmp_path):
    folders = save(tmp_path / "first"), shutil.copytree(tmp_path / "first", tmp_path / "second")
    check_refusal(ranks(2).outcomes(unread, folders), "", OSError)  # it goes on to read them
    tiny.edit_tensors(folders[1], lambda x: x | {"model.norm.weight": x["model.norm.weight"] + 1})
    check_refusal(ranks(2).outcomes(unread, folders), "rank 1 differs from rank 0: the model's f")
    tiny.edit_json(folders[1] / "config.json", rms_norm_eps=0.5)
    check_refusal(ranks(2).outcomes(unread, folders), "rms_norm_eps from 1e-06 to 0.5")


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"use_dora": True}, "it sets use_dora"),
        ({"modules_to_save": ["lm_head"]}, "it sets modules_to_save"),
        ({"targets": ["embed_tokens"]}, "it trains biases or the embedding: base_model"),
    ],
)
def test_an_adapter_that_is_no_plain_lora_is_refused(ranks, tmp_path, options, reason):
    folder = save(tmp_path / "base")
    tiny.add_lora(tiny.stock(folder), **options).save_pretrained(tmp_path / "lora")
    outcomes = ranks(2).outcomes(unread, [folder], adapter=tmp_path / "lora")
    check_refusal(outcomes, f"cannot be split: {reason}")


def test_a_share_that_cannot_be_loaded_leaves_no_rank_waiting(ranks, tmp_path):
    def spoil(tensors):
        tensors["model.layers.1.mlp.up_proj.weight"][100, 3] = torch.nan
        return tensors

    tiny.edit_tensors(save(tmp_path), spoil)
    first, second = ranks(2).outcomes(answers, tmp_path)
    check_refusal([first], "rank 1 has stopped", ConnectionError)
    check_refusal([second], "share of model.layers.1.mlp.up_proj.weight cannot be quantized")


def call_dense_shares(folder):
    dense = tiny.nf4(llm_int8_skip_modules=["lm_head", "model", "transformer"])
    model = split(folder, quantization_config=dense)
    layers = [x for x in model.base_model.modules() if isinstance(x, torch.nn.Linear)]
    for layer in layers:
        with pytest.raises(NotImplementedError, match="has no forward"):
            layer(torch.ones(1, 1, layer.weight.shape[1]))
    with pytest.raises(NotImplementedError, match="has no forward"):
        model(tiny.TOKENS)
    return {layer.weight.dtype for layer in layers}


@pytest.mark.parametrize("name", ["llama", "falcon"])  # Falcon has a class of its own for them
def test_dense_shares_have_no_forward_either(ranks, tmp_path, name):
    assert ranks(2).call(call_dense_shares, save(tmp_path, name)) == [{torch.float32}] * 2


def misuses(folder, target):
    model, rank = split(folder, adapter=target / "lora"), int(os.environ["RANK"])
    block, run = (
        model.get_base_model().model.layers[0],
        functools.partial(nf4fuse.score, model, None),
    )
    make = functools.partial(nf4fuse.generate, model, None)
    calls = [
        (NotImplementedError, "has no forward", lambda: model(tiny.TOKENS)),
        (NotImplementedError, "has no forward", lambda: model.generate(tiny.TOKENS)),
        (NotImplementedError, "has no forward", lambda: block.mlp(torch.ones(1, 1, 64))),
        (NotImplementedError, "one rank's share", lambda: model.save_pretrained(target / "out")),
        (
            NotImplementedError,
            "share",
            lambda: model.get_base_model().save_pretrained(target / "out"),
        ),
        (ValueError, "cannot be unpatched", lambda: nf4fuse.unpatch(model)),
        (TypeError, "cannot be copied", lambda: copy.deepcopy(model)),
        (ValueError, "rank 1 differs from rank 0: the prompts", lambda: run([[5, rank]])),
        (ValueError, "token_budget from '9' to '10'", lambda: run([[5]], token_budget=9 + rank)),
        (ValueError, "prompt 0 has 3 tokens", lambda: run([[5, 6, 7]], max_length=2)),
        (ValueError, "max_length must be positive", lambda: run([[5]], max_length=9 * rank)),
        (ValueError, "top_p must be", lambda: make([[5]], top_p=1 + rank)),
        ((TypeError, ValueError), "prompts must be", lambda: make([[5]] if rank else 5)),
    ]
    for kind, message, call in calls:
        with pytest.raises(kind, match=message):
            call()
    differently = model.disable_adapter() if rank else contextlib.nullcontext()
    with differently, pytest.raises(ValueError, match="the adapters' state"):
        run([[5, 6]])
    for watcher in (0, 1):
        hook = block.register_forward_hook(lambda *_: None)
        if rank != watcher:
            hook.remove()
        with hook, pytest.raises(ValueError, match="0 has a hook"):
            run([[5]])
    return run([torch.tensor([5, 6])])


def test_a_misuse_is_named_and_leaves_the_model_usable(ranks, tmp_path):
    tiny.add_lora(tiny.stock(folder := save(tmp_path / "base"))).save_pretrained(tmp_path / "lora")
    first, second = ranks(2).call(misuses, folder, tmp_path)
    assert first == second and not (tmp_path / "out").exists()


def load_with(folder, **options):
    """Rank 1 alone has those options."""
    own = options if os.environ["RANK"] == "1" else {}
    nf4fuse.load(folder, **{"tensor_parallel": 2, "device_map": "cpu"} | own)


@pytest.mark.parametrize(
    "options", [{"tensor_parallel": 3}, {"device_map": "auto"}, {"adapter": "./absent"}], ids=str
)
def test_a_bad_argument_of_load_on_one_rank_fails_on_all(ranks, tmp_path, options):
    outcomes = ranks(2).outcomes(load_with, save(tmp_path), **options)
    assert all(isinstance(outcome, (OSError, ValueError)) for outcome in outcomes)


def on_untested_ground(folder, is_faulty):
    from test_trust import new_process

    attend = cpu.attend
    spoiled = lambda *given: attend(*given) or given[-1].mul_(1 + is_faulty)  # noqa: E731
    with (
        new_process(folder / f"record {os.environ['RANK']}"),
        mock.patch.dict(ground.TESTED, transformers=((5, 0), (5, 1))),
        mock.patch.object(cpu, "attend", spoiled),
        tiny.fallbacks() as messages,
        tiny.counting() as calls,
    ):
        found = answers(folder)
    return found[1], "step" in calls, len(messages)


@pytest.mark.parametrize("is_faulty", [False, True])
def test_the_reference_stands_in_for_kernels_that_fail_their_check(ranks, tmp_path, is_faulty):
    expected = answers(folder := save(tmp_path), 1)[1], not is_faulty, int(is_faulty)
    assert ranks(2).call(on_untested_ground, folder, is_faulty) == [expected] * 2


def failing_step(folder, victim):
    model, is_victim = split(folder), int(os.environ["RANK"]) == victim
    step = mock.Mock(side_effect=MemoryError) if is_victim else DirectStep.run
    kind = MemoryError if is_victim else ConnectionError
    with mock.patch.object(DirectStep, "run", step), pytest.raises(kind):
        nf4fuse.score(model, None, PROMPTS)
    nf4fuse.score(model, None, PROMPTS)


@pytest.mark.parametrize("victim", [0, 2])
def test_a_step_that_fails_on_one_rank_fails_on_all(ranks, tmp_path, victim):
    outcomes = ranks(3).outcomes(failing_step, save(tmp_path, "bloom"), victim)
    check_refusal(outcomes, "the ranks have parted", ConnectionError)
