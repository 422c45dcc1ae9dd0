"""Where the tests have not run, the product checks itself, and runs stock code if that fails."""

import contextlib
import inspect
import os
import re
import sys
import tempfile
import tomllib
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch

import nf4fuse
import tiny
from backward_problems import EVERY_BACKWARD_KERNEL
from nf4fuse import FallbackWarning, NF4Weight, backends, features, generate, load, patch
from nf4fuse.backends import cases, choice, cpu, ground, reference, trust
from nf4fuse.backends.program import Angles
from nf4fuse.hf import trial
from problems import EVERY_KERNEL
from recurrent_problems import EVERY_RECURRENT_KERNEL
from sampling_problems import EVERY_SAMPLING_KERNEL
from solo import PROMPTS, solo_tokens
from tiny import CLOSE, distance, fallbacks, logits

FP32, BF16, FP16 = torch.float32, torch.bfloat16, torch.float16
REPORT = "please report this.*nf4fuse check"
ONE_BLOCK = {"num_hidden_layers": 1, "intermediate_size": 64}


@contextlib.contextmanager
def new_process(record):
    """Nothing is known but what that folder remembers."""
    with (
        mock.patch.object(ground, "_path", Path(record).joinpath),
        mock.patch.multiple(trust, _verdicts={}, _passed=set(), _told=set()),
        mock.patch.object(trial, "_verdicts", {}),
    ):
        yield


@pytest.fixture
def newer(monkeypatch, tmp_path):
    """A transformers past the tested ones."""
    monkeypatch.setitem(ground.TESTED, "transformers", ((5, 0), (5, 1)))
    with new_process(tmp_path / "record"):
        yield


@pytest.fixture
def checks():
    """Counts the runs of an op's case, and those of a model's trial."""
    with (
        mock.patch.object(cases, "difference", wraps=cases.difference) as ops,
        mock.patch.object(trial, "_try", wraps=trial._try) as models,
    ):
        yield lambda: (ops.call_count, models.call_count)


def tokens_of(model):
    return [each.tokens for each in generate(model, None, PROMPTS[:2], max_new_tokens=4)]


def stock_tokens(stock):
    return [solo_tokens(stock, prompt) for prompt in PROMPTS[:2]]


def spoil_attention(monkeypatch):
    attend = cpu.attend
    monkeypatch.setattr(cpu, "attend", lambda *given: attend(*given) or given[-1].mul_(1.1))


def swap_cos_and_sin(monkeypatch):
    """As if transformers had changed their order, which no op's case can see."""
    swapped = lambda cos, sin, *rest: Angles(sin, cos, *rest)  # noqa: E731
    monkeypatch.setattr("nf4fuse.hf.description.ops.Angles", swapped)


def lose_a_name(monkeypatch):
    gone = mock.Mock(side_effect=AttributeError("no attribute 'lazy_initialization'"))
    monkeypatch.setattr("nf4fuse.hf.patching.caches.ModelCache._plain_layer", gone)


def test_on_tested_ground_nothing_is_checked(byte_model, checks, tmp_path):
    if ground.untested_libraries():
        pytest.skip(f"these are outside the tested range: {ground.untested_libraries()}")
    with new_process(tmp_path):
        tokens_of(load(byte_model, device_map="cpu"))
    assert checks() == (0, 0)


@pytest.mark.parametrize(
    ("library", "version"),
    [
        ("transformers", "5.99.0.dev0"),
        ("transformers", "5.16.2"),
        ("torch", "3.0.0+cu140"),
        ("bitsandbytes", "1.0.0"),
    ],
)
def test_an_untested_library_is_noticed(library, version):
    with mock.patch.object(sys.modules[library], "__version__", version):
        assert ground.untested_libraries()[library] == version


def test_a_pass_is_remembered_for_those_versions(byte_model, newer, checks, tmp_path):
    def run():
        with new_process(tmp_path / "record"), tiny.counting() as calls:
            before, state = checks(), torch.get_rng_state()
            found = tokens_of(load(byte_model, device_map="cpu"))
        assert calls[-1] == "step" and torch.equal(state, torch.get_rng_state())
        return found, tuple(now - then for now, then in zip(checks(), before, strict=True))

    expected, count = stock_tokens(tiny.stock(byte_model)), len(cases.every_case("cpu", FP32))
    assert run() == (expected, (count, 2))  # the patched model, and the engine
    assert run() == (expected, (0, 0))
    with mock.patch.object(sys.modules["bitsandbytes"], "__version__", "0.50.99"):
        assert run() == (expected, (0, 2))
    with mock.patch.object(ground, "device_name", return_value="another card"):
        assert run() == (expected, (count, 2))


def test_a_pass_on_one_back_end_is_none_for_another(byte_model, newer, checks, monkeypatch):
    for name, trials in [("reference", 1), ("cpu", 2), ("reference", 2)]:
        monkeypatch.setenv("NF4FUSE_BACKEND", name)
        assert patch(tiny.stock(byte_model)).blocks and checks()[1] == trials


def test_a_check_that_cannot_begin_has_failed(byte_model, newer, monkeypatch):
    monkeypatch.setattr(cases, "every_case", mock.Mock(side_effect=AttributeError("a name")))
    with pytest.warns(FallbackWarning, match=f"the check cannot run.*a name.*{REPORT}"):
        model = load(byte_model, device_map="cpu")
    for module in model.modules():
        module.support_avx512bf16_for_cpu = False  # it rounds to bfloat16
    assert tokens_of(model) == stock_tokens(tiny.stock(byte_model))


def test_a_record_that_cannot_be_written_is_no_error(byte_model, newer, tmp_path):
    (tmp_path / "record").touch()
    assert patch(tiny.stock(byte_model)).blocks


@pytest.mark.parametrize("dtype", [FP32, BF16], ids=str)
@pytest.mark.parametrize("name", ["gemma3_text", "bloom", "mixtral", "qwen3_moe", "mpt", "phi"])
def test_sound_models_pass(stock_and_patched, newer, checks, name, dtype):
    with tiny.counting() as calls:
        tokens_of(stock_and_patched(name, dtype=dtype)[1])
    assert checks()[1] == 2 and calls[-1] == "step"


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [FP32, BF16, FP16], ids=str)
def test_a_trained_model_passes(real_model, newer, checks, dtype):
    with tiny.counting() as calls:
        tokens_of(load(real_model, dtype=dtype, device_map="cpu"))
    assert checks()[1] == 2 and calls[-1] == "step"


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (spoil_attention, "'attention, decode' is off by 1.0e-01"),
        (swap_cos_and_sin, "the patched model is .* from stock on .*, with transformers 5"),
        (lose_a_name, "fails .*AttributeError: no attribute 'lazy_initialization'"),
    ],
)
@pytest.mark.parametrize("name", ["llama", "mixtral"])
def test_a_fault_leaves_stock_code_and_one_warning(
    tmp_path, newer, monkeypatch, name, fault, cause
):
    stock = tiny.stock(folder := tiny.save_model(tmp_path / name, name))
    fault(monkeypatch)
    with fallbacks() as messages:
        model = load(folder, quantize_experts=True, device_map="cpu")
        for module in model.modules():
            module.support_avx512bf16_for_cpu = False
        with tiny.counting() as calls, mock.patch.object(cpu, "project_experts", None):
            assert distance(logits(model), logits(stock)) < 1e-5
            assert tokens_of(model) == stock_tokens(stock)
    assert calls == []
    assert len(messages) == 1 and re.search(f"{cause}.*{REPORT}", messages[0])
    with pytest.raises(ValueError, match=f"strict=True.*{cause}"):
        patch(model, strict=True)


def test_an_op_by_itself_falls_back_to_the_reference(newer, monkeypatch):
    q, k, v = torch.randn(3, 1, 2, 5, 16)
    spoil_attention(monkeypatch)
    with pytest.warns(FallbackWarning, match=f"is off by.*{REPORT}"):
        found = nf4fuse.attention(q, k, v)
    assert torch.equal(found, nf4fuse.attention(q, k, v, backend="reference"))


def test_a_first_use_under_a_transform_or_autocast_passes(newer):
    weight, x = NF4Weight.quantize(torch.randn(8, 64)), torch.randn(2, 64)
    with torch.autocast("cpu"), pytest.warns(FallbackWarning, match="torch.func"):
        torch.func.vmap(lambda row: nf4fuse.linear(row, weight))(x)
    assert backends.find(None, x) is cpu


def test_a_change_that_only_the_engine_misses(byte_model, newer, monkeypatch):
    """The model's own forward scales its logits, which the blocks do not see."""
    kind, forward = tiny.transformers.LlamaForCausalLM, tiny.transformers.LlamaForCausalLM.forward

    def scaling(*arguments, **options):
        output = forward(*arguments, **options)
        output.logits = -output.logits
        return output

    scaling.__signature__ = inspect.signature(forward)
    monkeypatch.setattr(kind, "forward", scaling)
    monkeypatch.setattr("nf4fuse.hf.reasons._is_stock", lambda _: True)
    with fallbacks() as messages:
        model = load(byte_model, device_map="cpu")
        assert tokens_of(model) == tokens_of(model) == stock_tokens(tiny.stock(byte_model))
    assert len(messages) == 1 and "the engine is 2.0e+00 from stock" in messages[0]


def test_a_model_that_does_not_generate_is_tried_by_its_states(byte_model, newer, monkeypatch):
    model = tiny.stock(byte_model).model
    assert patch(model).blocks
    swap_cos_and_sin(monkeypatch)
    with new_process(tempfile.mkdtemp()), pytest.warns(FallbackWarning, match="from stock on"):
        assert not patch(tiny.stock(byte_model).model).fused


def test_a_block_by_itself_cannot_be_tried_and_stays_stock(byte_model, newer):
    with pytest.warns(FallbackWarning, match="cannot be compared with the stock code of"):
        assert not patch(tiny.stock(byte_model).model.layers[0]).fused


def test_stock_is_no_yardstick_where_it_is_wrong_itself(tmp_path, newer, monkeypatch):
    monkeypatch.setattr("bitsandbytes.nn.Linear4bit.forward", None)
    folder = tiny.save_llama(tmp_path / "model", hidden_size=32, intermediate_size=96)
    assert patch(tiny.stock(folder)).blocks


def test_threads_that_begin_together_share_one_trial(byte_model, newer, checks):
    model, filters = load(byte_model, device_map="cpu"), list(warnings.filters)
    with ThreadPoolExecutor(3) as pool:
        first, *others = pool.map(tokens_of, [model] * 3)
    assert others == [first] * 2 and checks()[1] == 2 and warnings.filters == filters


def test_a_compiled_model_is_tried_all_the_same(byte_model, newer, monkeypatch):
    model = tiny.stock(byte_model)
    model.forward = torch.compile(model.forward, dynamic=True, backend="eager")
    swap_cos_and_sin(monkeypatch)
    with pytest.warns(FallbackWarning, match="from stock on"):
        assert not patch(model).fused


def test_a_model_with_no_single_embedding_is_patched(tmp_path, newer, monkeypatch):
    model = tiny.stock(tiny.save_model(tmp_path, "olmo", intermediate_size=64))
    monkeypatch.setattr(model, "get_input_embeddings", mock.Mock(side_effect=NotImplementedError))
    assert patch(model).linears


@pytest.mark.parametrize(
    "place", ["backends.cpu.attend", "hf.patching.caches.ModelCache._plain_layer"]
)
def test_a_fault_that_loses_the_device_is_remembered(byte_model, newer, tmp_path, place):
    fault = RuntimeError("CUDA error: an illegal memory access was encountered")
    for fails in (mock.patch(f"nf4fuse.{place}", side_effect=fault), contextlib.nullcontext()):
        with new_process(tmp_path), fails, pytest.warns(FallbackWarning, match="illegal memory"):
            assert not patch(tiny.stock(byte_model)).linears


@pytest.mark.parametrize(("precision", "dtype"), [("highest", FP32), ("high", FP16)])
def test_the_limit_allows_for_torchs_own_tf32(precision, dtype):
    torch.set_float32_matmul_precision(precision)
    try:
        assert cases.rounding_of(FP32, torch.device("cuda")) is dtype
    finally:
        torch.set_float32_matmul_precision("highest")


def test_a_near_tie_is_no_failure():
    mixture, dense, stock = tiny.dense("mixtral"), tiny.dense(), torch.randn(4, 9, 96)
    ours = stock.clone()
    ours[0], ours[1, 3:] = ours[2], ours[3, 3:]  # other experts, from those tokens on
    assert trial.distance(mixture, ours, stock) == 0 < 0.5 < trial.distance(dense, ours, stock)
    assert trial.distance(mixture, 1.2 * stock, stock) == pytest.approx(0.2)
    assert trial.distance(dense, 0 * stock, 0 * stock) == 0
    ours[:, -3:] = 0  # in decode alone
    assert trial.distance(mixture, ours, stock) == 1
    ours[3, 0, 0] = torch.nan
    assert not trial.distance(mixture, ours, stock) <= 1


def test_a_name_that_is_gone_at_import_is_named(byte_model, monkeypatch):
    model = tiny.stock(byte_model)
    for name in ("patching.modules", "loading.quantizer"):
        monkeypatch.delitem(sys.modules, f"nf4fuse.hf.{name}", raising=False)
        monkeypatch.delattr(f"nf4fuse.hf.{name}", raising=False)
    monkeypatch.delattr("bitsandbytes.nn.LinearNF4")
    with pytest.warns(FallbackWarning, match="a library has changed.*LinearNF4"):
        assert not patch(model).linears
    monkeypatch.delattr("transformers.integrations.bitsandbytes.Bnb4bitQuantize")
    with pytest.raises(ImportError, match=r"Bnb4bitQuantize.*call nf4fuse\.patch"):
        load(byte_model)


def test_no_library_that_users_have_is_held_back():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"].values()
    pinned = [each for group in (project["dependencies"], *extras) for each in group if "<" in each]
    assert not [each for each in pinned if re.match("|".join(["triton", *ground.TESTED]), each)]


def test_an_unknown_feature_is_refused(monkeypatch):
    monkeypatch.setenv("NF4FUSE_DISABLE", "Overlap, graphs")
    assert features.disabled() == {"graphs", "overlap"}
    monkeypatch.setenv("NF4FUSE_DISABLE", "graph")
    with pytest.raises(ValueError, match="takes graphs and overlap, with commas, got 'graph'"):
        features.disabled()


@contextlib.contextmanager
def on_a_card(arch=80, **options):
    """CPU tensors get what those on such a card would, with no back end named."""
    import emulator

    launched = emulator.install(arch, **options)
    with tempfile.TemporaryDirectory() as record, new_process(record):  # noqa: SIM117
        with mock.patch.object(choice, "_own", choice._triton):
            yield launched


def stock_and_saved(folder, dtype=FP32):
    settings = tiny.nf4(bnb_4bit_compute_dtype=dtype)
    stock = tiny.stock(tiny.save_llama(folder, dtype, **ONE_BLOCK), settings, dtype)
    return stock, lambda: load(folder, device_map="cpu")


def like_stock(model, stock):
    for module in model.modules():
        module.support_avx512bf16_for_cpu = False
    return torch.equal(logits(model), logits(stock)) and tokens_of(model) == tokens_of(stock)


def run_on_a_bad_card(arch, dtype, pattern=None, replacement=None):
    options = {"edit": lambda ptx: re.sub(pattern, replacement, ptx)} if pattern else {}
    with tempfile.TemporaryDirectory() as folder:
        stock, loaded = stock_and_saved(folder, dtype)
        with on_a_card(arch, **options) as launched, fallbacks() as messages:
            model = loaded()
            launched.clear()
            with mock.patch.object(reference, "project", None):
                return like_stock(model, stock), len(launched), messages


@pytest.mark.triton
@pytest.mark.parametrize(
    ("arch", "dtype", "pattern", "replacement", "cause"),
    [
        (80, BF16, "0x4051", "0x5140", f"'Q, K, V, 1 x 1024' is off by .*{REPORT}"),
        (80, FP16, r"\bmma\.", "wmma.", f"few_kernel cannot compile or launch.*{REPORT}"),
        (75, BF16, None, None, "bfloat16 needs sm_80"),
        (70, FP16, None, None, "need sm_75 or later"),
    ],
    ids=["a planted fault", "no launch", "a T4", "a V100"],
)
@pytest.mark.compiles(function=run_on_a_bad_card)
def test_on_a_bad_card_the_answers_are_stocks(outcome, arch, dtype, pattern, replacement, cause):
    is_like_stock, launches, (message,) = outcome.result()
    assert is_like_stock and not launches
    assert re.search(cause, message)


def run_on_a_sound_card():
    with tempfile.TemporaryDirectory() as folder:
        stock, loaded = stock_and_saved(folder, FP16)
        with on_a_card() as launched, fallbacks() as messages:
            backends.find(None, torch.empty(0, dtype=FP16))
            checked = {launch.name for launch in launched}
            model = loaded()
            launched.clear()
            error = distance(logits(model, tiny.TOKENS[:1, :4]), logits(stock, tiny.TOKENS[:1, :4]))
            return checked, error, len(launched), messages


@pytest.mark.triton
@pytest.mark.slow
@pytest.mark.compiles(function=run_on_a_sound_card)
def test_a_sound_card_passes_a_check_of_every_kernel(outcome):
    checked, error, launches, messages = outcome.result()
    problems = EVERY_KERNEL | EVERY_BACKWARD_KERNEL | EVERY_RECURRENT_KERNEL | EVERY_SAMPLING_KERNEL
    assert checked == set().union(*problems.values())
    assert error < 1e-2 and launches and not messages


def fail_after_the_check(call):
    """A variant that the check has not compiled."""
    from triton.runtime.errors import OutOfResources
    from triton.runtime.jit import JITFunction

    with tempfile.TemporaryDirectory() as folder:
        stock, loaded = stock_and_saved(folder)
        model = loaded()
    use = tokens_of if call == "the engine" else logits
    with on_a_card(), fallbacks() as messages:
        with mock.patch.object(trust, "_judge", return_value=""):
            backends.find(None, torch.empty(0))
        failing = mock.Mock(side_effect=OutOfResources(2**20, 2**16, "shared memory"))
        with mock.patch.object(trial, "is_needed", lambda _: False):  # noqa: SIM117
            with mock.patch.object(JITFunction, "run", failing):
                first = distance(torch.as_tensor(use(model)), torch.as_tensor(use(stock)))
                failing.reset_mock()
                with mock.patch.object(reference.program, "Walk", None):
                    later = distance(logits(model), logits(stock)), tokens_of(model)
    return first, later[0], later[1] == tokens_of(stock), failing.call_count, messages


@pytest.mark.triton
@pytest.mark.parametrize("call", ["the engine", "its own forward"])
@pytest.mark.compiles(function=fail_after_the_check)
def test_a_kernel_that_fails_later_spoils_no_call(outcome, call):
    first, later, has_stocks_tokens, tries, (message,) = outcome.result()
    assert first < CLOSE and later < CLOSE and has_stocks_tokens and not tries
    assert re.search(f"cannot compile or launch.*shared memory.*{REPORT}", message)


def start_without(missing):
    import triton
    from triton.backends.nvidia.driver import CudaDriver

    from nf4fuse.kernels import target

    class Unstarted:
        def __getattr__(self, name):
            return getattr(CudaDriver(), name)

    triton.runtime.driver.set_active(Unstarted())
    on_the_gpu = mock.patch.multiple(torch.Tensor, is_cpu=False, is_cuda=True)
    with tempfile.TemporaryDirectory() as empty, contextlib.ExitStack() as stack:
        model = stock_and_saved(empty)[0]
        stack.enter_context(mock.patch.object(target, "_FAILED_STARTS", {}))
        if missing == "a C compiler":
            stack.enter_context(mock.patch.dict(os.environ, PATH=empty, CC=""))
        elif missing == "Python.h":
            stack.enter_context(mock.patch("sysconfig.get_path", return_value=empty))
        with fallbacks() as messages, on_the_gpu:
            report = patch(model)
    return report.linears, messages


@pytest.mark.triton
@pytest.mark.skipif(torch.cuda.is_available(), reason="needs no real driver")
@pytest.mark.parametrize("missing", ["a C compiler", "Python.h", "libcuda"])
@pytest.mark.compiles(function=start_without)
def test_what_triton_lacks_is_named(outcome, missing):
    linears, (message,) = outcome.result()
    assert not linears and f"Triton lacks {missing}" in message


def launch_without(disabled):
    import emulator
    from nf4fuse.kernels import graphs

    launched, weight = emulator.install(90), NF4Weight.quantize(torch.randn(16, 64))
    with mock.patch.dict(os.environ, NF4FUSE_DISABLE=disabled):
        found = nf4fuse.linear(x := torch.randn(1, 64), weight, backend="triton")
        with mock.patch.object(graphs, "_Capturer"):
            has_graphs = graphs.graph_capturer(torch.device("cuda", 0)) is not None
    error = distance(found, x @ weight.dequantize().T)
    return error, launched[0].kernel.metadata.launch_pdl, has_graphs


@pytest.mark.triton
@pytest.mark.parametrize("disabled", ["", "graphs", "graphs,overlap"])
@pytest.mark.compiles(function=launch_without)
def test_features_can_be_turned_off(outcome, disabled):
    error, overlaps, has_graphs = outcome.result()
    assert error < CLOSE
    assert (overlaps, has_graphs) == ("overlap" not in disabled, "graphs" not in disabled)
