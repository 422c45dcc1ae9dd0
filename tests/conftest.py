import copy
import functools
import gc
import importlib.util
import os
import platform
import sys
from typing import NamedTuple
from unittest import mock

# Kernels compile beside the tests, and torch's idle threads would spin on the core that this needs.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

import pytest
import torch

import background
from nf4fuse import patch
from nf4fuse.backends import cpu, trust

HAS_TRITON = importlib.util.find_spec("triton") is not None
HAS_GPU = torch.cuda.is_available()
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def pytest_addoption(parser):
    parser.addoption(
        "--ptx", action="store_true", help="run every Triton test in the PTX emulator (slow)"
    )


def pytest_configure(config):
    # In pyproject.toml, this filter would import torch before OMP_WAIT_POLICY is set.
    config.addinivalue_line("filterwarnings", "error::nf4fuse.FallbackWarning")
    config.pluginmanager.register(background)
    if config.getoption("--ptx"):
        import emulator

        emulator.install()
    elif not HAS_GPU:
        os.environ["TRITON_INTERPRET"] = "1"  # before anything imports Triton
        if HAS_TRITON:
            _patch_the_language_once_a_launch()


def _patch_the_language_once_a_launch():
    """The interpreter does it anew at each call of a helper, which takes a third of its time."""
    from triton.runtime import interpreter

    patch_language, launch, seen = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def once(function):
        is_new = function.__module__ not in seen
        seen.add(function.__module__)
        return patch_language(function) if is_new else None

    def afresh(*arguments, **options):
        seen.clear()
        return launch(*arguments, **options)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = once, afresh


@pytest.fixture(scope="module", autouse=True)
def _frozen_heap():
    """Or each collection would walk the libraries again, and all that earlier tests have cached."""
    gc.collect()
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()  # or Triton's bindings report leaks at exit


def pytest_report_header(config):
    where = "the GPU" if HAS_GPU else "the interpreter"
    where = "the PTX emulator" if config.getoption("--ptx") else where
    return f"nf4fuse: CPU kernels for {', '.join(cpu.INSTRUCTION_SETS)}; Triton on {where}"


def pytest_runtest_setup(item):
    is_wanted = os.environ.get("NF4FUSE_SLOW") or HAS_GPU or item.config.getoption("--ptx")
    if item.get_closest_marker("slow") and not is_wanted:
        pytest.skip("slow: set NF4FUSE_SLOW=1")
    if item.get_closest_marker("triton") and not HAS_TRITON:
        pytest.skip("Triton is not installed")


class Backend(NamedTuple):
    name: str
    device: str


# A CPU picks one form of the tiled kernel, so the tests force each in turn. The two kinds of
# AVX-512 differ in one instruction, and native/same_bits.cpp runs all that a CPU has.
AVX512 = "avx512bw" if cpu.INSTRUCTION_SETS[0] == "avx512bw" else "avx512"
CPU_KERNELS = ["scalar", "avx2", "avx2+winograd", AVX512, f"{AVX512}+winograd"]
if platform.machine().lower() in ("aarch64", "arm64"):
    CPU_KERNELS = ["scalar", "neon"]


def use_cpu_kernels(monkeypatch, kernels):
    instruction_set, _, winograd = kernels.partition("+")
    if instruction_set not in cpu.INSTRUCTION_SETS:
        pytest.skip(f"this CPU has no {instruction_set}")
    monkeypatch.setenv("NF4FUSE_ISA", instruction_set)
    monkeypatch.setattr(cpu, "WINOGRAD", bool(winograd))


@pytest.fixture(params=CPU_KERNELS)
def cpu_kernels(request, monkeypatch):
    use_cpu_kernels(monkeypatch, request.param)


@pytest.fixture
def triton_device(request):
    return "cuda" if HAS_GPU and not request.config.getoption("--ptx") else "cpu"


@pytest.fixture(
    params=["reference", *CPU_KERNELS, pytest.param("triton", marks=pytest.mark.triton)]
)
def backend(request, monkeypatch, triton_device):
    if request.param in CPU_KERNELS:
        use_cpu_kernels(monkeypatch, request.param)
        return Backend("cpu", "cpu")
    return Backend(request.param, triton_device if request.param == "triton" else "cpu")


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture(scope="session", autouse=True)
def _own_record_of_checks(tmp_path_factory):
    """The tests plant faults, so they must neither read nor write the user's."""
    with mock.patch("nf4fuse.backends.ground._path", tmp_path_factory.mktemp("checks").joinpath):
        yield


@pytest.fixture(scope="session", autouse=True)
def _trusted_gpu():
    """The tests are to find a kernel's faults, which falling back to stock would hide."""
    if not HAS_GPU:
        yield
        return
    judge = trust._judge
    with (
        mock.patch.object(trust, "_judge", lambda b, *rest: judge(b, *rest) if b is cpu else ""),
        mock.patch("nf4fuse.backends.is_on_trial", return_value=False),
    ):
        yield


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _own_accelerator():
    """accelerate keeps a trainer's precision for the whole process, and refuses another."""
    yield
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)


@pytest.fixture(scope="session")
def bnb():
    return pytest.importorskip("bitsandbytes", reason="needs bitsandbytes: install nf4fuse[hf]")


@pytest.fixture(scope="session")
def stock_and_patched(tmp_path_factory):
    """Gives two fresh copies of a miniature model, by its name in tiny.CONFIGS."""
    import tiny

    @functools.cache
    def build(name, device, **options):
        return tiny.stock(
            tiny.save_model(tmp_path_factory.mktemp(name), name), device=device, **options
        )

    def pair(name, device="cpu", **options):
        tiny.skip_if_old(name)
        stock, ours = (copy.deepcopy(build(name, device, **options)) for _ in range(2))
        assert len(patch(tiny.with_nf4_experts(ours), strict=True).fused) == tiny.attentions(ours)
        return stock, ours

    return pair


@pytest.fixture(scope="session")
def byte_model(tmp_path_factory):
    """The folder of a miniature Llama, with a tokenizer of bytes."""
    import tiny

    folder = tmp_path_factory.mktemp("bytes")
    tiny.byte_tokenizer().save_pretrained(folder)
    return tiny.save_llama(folder, vocab_size=tiny.BYTE_VOCABULARY, max_position_embeddings=64)


@pytest.fixture(scope="session")
def real_model():
    """The folder of a small trained model, downloaded once."""
    for module in ("transformers", "accelerate", "bitsandbytes"):
        pytest.importorskip(module, reason=f"needs {module}: install nf4fuse[hf]")
    from huggingface_hub import snapshot_download

    try:
        return snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    except OSError as error:
        pytest.skip(f"cannot download {MODEL}: {type(error).__name__}")
