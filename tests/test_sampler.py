"""From logits to a token, on every back end."""

import itertools

import numpy as np
import pytest
import torch

from nf4fuse import _C, backends
from nf4fuse.backends import cpu, reference
from nf4fuse.backends.sampler import NONE_ALLOWED, NOT_FINITE, Draw, edits_of, encode
from nf4fuse.engine.params import Params
from nf4fuse.engine.sampler import Sampler
from problems import DTYPES
from sampling_problems import Sampled, random_draws

SETTINGS = [(1.0, 0, 1.0, 0.0), (0.5, 9, 1.0, 0.0), (2.0, 0, 0.7, 0.0), (1.0, 20, 0.8, 0.05)]
HOT = 1e9  # a temperature at which all tokens that top-k keeps are equally likely


@pytest.fixture
def sample(backend):
    def on_backend(logits, draws):
        logits = torch.as_tensor(logits, device=backend.device).reshape(-1, len(logits[0]))
        return backends.choose(backend.name, logits).sample(logits, draws).tolist()

    return on_backend


def keyed(count, *settings, **options):
    return [Draw(0, *settings, key=0x9E3779B97F4A7C15 * n % 2**64, **options) for n in range(count)]


def stock_probabilities(logits, temperature, top_k, top_p, min_p):
    transformers = pytest.importorskip("transformers")
    warpers = [
        transformers.TemperatureLogitsWarper(temperature),
        transformers.TopKLogitsWarper(top_k or len(logits)),
        transformers.TopPLogitsWarper(top_p),
        transformers.MinPLogitsWarper(min_p),
    ]
    return transformers.LogitsProcessorList(warpers)(None, logits[None].double())[0].softmax(0)


def rows_draws(params, rows, tokens):
    """As the engine makes them, for so many tokens of so many prompts."""
    pairs = itertools.product(range(rows), range(tokens))
    return [Sampler(params, index).draw(0, [1], count, 1) for index, count in pairs]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("size", [1, 63, 65, 2100])
def test_tokens_are_those_of_float64(backend, size, dtype):
    Sampled(size, dtype, 4 if backend.name == "triton" else 60).check(*backend)


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_frequencies_are_those_of_the_exact_distribution(settings):
    logits = 2 * torch.randn(100)
    temperature, top_k, top_p, min_p = settings
    draws = rows_draws(Params(temperature, top_k, top_p, min_p=min_p), 200, 200)
    counts = cpu.sample(logits[None], draws).bincount(minlength=100)
    expected = len(draws) * stock_probabilities(logits, *settings)
    is_kept = expected > 0
    assert not counts[~is_kept].any()
    chi_square = ((counts - expected) ** 2 / expected)[is_kept].sum()
    assert abs(chi_square - is_kept.sum()) < 4 * (2 * is_kept.sum()) ** 0.5


def test_a_tail_that_24_random_bits_could_not_reach_gets_its_share():
    logits = torch.full((2**19,), -18.0)  # each has a chance of 1.5e-8
    logits[7] = 0
    tokens = cpu.sample(logits[None], rows_draws(Params(1.0), 100, 60))
    expected = len(tokens) * (1 - logits.double().softmax(0)[7])
    assert abs((tokens != 7).sum() - expected) < 3 * expected**0.5
    assert len(tokens.unique()) == (tokens != 7).sum() + 1


def test_neighbouring_seeds_rows_and_positions_are_independent():
    draws = [draw for seed in range(40) for draw in rows_draws(Params(1.0, seed=seed), 20, 20)]
    assert len({draw.key for draw in draws}) == len(draws)
    tokens = cpu.sample(torch.zeros(1, 4), draws).view(40, 20, 20)
    for axis in range(3):
        assert abs((tokens.diff(dim=axis) == 0).float().mean() - 1 / 4) < 0.015


@pytest.mark.parametrize("top_p", [1e-30, 1e-9, 0.3, 0.99, 1 - 1e-9, 1.0])
@pytest.mark.parametrize("top_k", [0, 3, 300, 5000])
@pytest.mark.parametrize("min_p", [0.0, 0.02, 1.0])
def test_the_kept_tokens_are_those_of_transformers(top_k, top_p, min_p):
    logits = 4 * torch.randn(1000)
    scores = reference.sampler.warped(logits[None], [Draw(0, 0.7, top_k, top_p, min_p)])[0]
    expected = stock_probabilities(logits, 0.7, top_k, top_p, min_p)
    assert torch.equal(scores.isfinite(), expected > 0)
    torch.testing.assert_close(scores.double().softmax(0), expected, rtol=1e-4, atol=0)


@pytest.mark.parametrize(("top_k", "top_p"), [(5, 1.0), (0, 0.5), (12, 0.9), (0, 0.97)])
def test_the_kernel_draws_every_kept_token_and_no_other(cpu_kernels, top_k, top_p):
    logits = torch.randn(70) / 2
    tokens = cpu.sample(logits[None], keyed(4000, 1.0, top_k, top_p))
    is_kept = stock_probabilities(logits, 1.0, top_k, top_p, 0.0) > 0
    assert torch.equal(tokens.bincount(minlength=70) > 0, is_kept)


def test_ties_at_the_edge_all_stay(sample):
    logits = [[0.0, 2.0, -0.0, -1.0, 0.0]]
    assert set(sample(logits, keyed(20, HOT, 2))) == {0, 1, 2, 4}
    assert set(sample(logits, keyed(20, HOT, 0, 0.3))) == {0, 1, 2, 4}
    assert sample([[1.0, 3.0, 3.0]], [Draw(0)]) == [1]


@pytest.mark.parametrize("settings", [(0.0,), (1e300, 2), (1.0, 3, 0.5), (1.0, 0, 1 - 1e-12, 0.5)])
def test_one_finite_logit(sample, settings):
    assert sample([[-np.inf] * 70 + [-3e38, -np.inf]], keyed(3, *settings)) == [70] * 3


@pytest.mark.parametrize("settings", [(1e-300,), (1e-6,), (1.0, 0, 1e-300), (1.0, 0, 1.0, 1.0)])
def test_settings_that_leave_only_the_likeliest(sample, settings):
    assert sample([[1.0, -np.inf, 1.001, 0.0, -3e38]], keyed(6, *settings)) == [2] * 6


def test_a_tiny_temperature_still_draws_among_ties(sample):
    assert set(sample([[3e4, 1e4, 3e4]], keyed(10, 1e-300))) == {0, 2}


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_what_is_not_finite_is_an_error_of_its_own_row(sample, temperature):
    logits = [[0.0, np.nan], [-np.inf, 5.0], [0.0, np.inf], [-np.inf, -np.inf]]
    ban = [edits_of([1], np.inf)]
    draws = [Draw(slot, temperature, 0, 0.9) for slot in range(4)]
    draws += [draws[0]._replace(edits=ban), draws[1]._replace(edits=ban)]
    assert sample(logits, draws) == [NOT_FINITE, 1, *[NOT_FINITE] * 3, NONE_ALLOWED]


def test_a_forced_token_wins_whatever_its_logit(sample):
    assert sample([[3e38, -np.inf]], [Draw(0, edits=[edits_of([1], -np.inf)])]) == [1]


@pytest.mark.parametrize(("penalty", "token"), [(1e-300, 1), (1e300, 3)])
def test_a_penalty_that_overflows(sample, penalty, token):
    draws = keyed(2, 0.01, edits=[edits_of([0, 1, 2], 0, penalty)])
    assert sample([[0.0, 9.0, -9.0, 1.0]], draws) == [token] * 2


def test_tokens_depend_on_neither_the_batch_nor_threads_nor_the_cpu(threads, monkeypatch):
    logits, draws = torch.randn(4, 9000).bfloat16(), random_draws(40, 4, 9000)
    alone = [cpu.sample(logits[[d.slot]], [d._replace(slot=0)]).item() for d in draws]
    for name, count in zip(cpu.INSTRUCTION_SETS, itertools.cycle([3, 1]), strict=False):
        monkeypatch.setenv("NF4FUSE_ISA", name)
        threads(count)
        assert cpu.sample(logits, draws).tolist() == alone


def test_top_p_decays_down_to_its_bound():
    logits = torch.tensor([[0.4, 0.3, 0.2, 0.1]]).log()
    tokens = cpu.sample(logits, rows_draws(Params(1.0, 0, 1.0, 0.8, 0.45), 200, 7)).view(200, 7)
    assert [len(column.unique()) for column in tokens.T] == [4, 3, 2, 2, 2, 2, 2]


@pytest.mark.parametrize(
    ("place", "word", "message"),
    [(0, 9, "cut short"), (1, 1, "has no logits"), (5, -1, "temperature"), (12, 99, "cut short"),
     (13, 99, "mask"), (15, 0, "NaN")],
)  # fmt: skip
def test_the_binding_refuses_broken_draws(place, word, message):
    words = encode([Draw(0, edits=[edits_of([1], 2)])])
    words[place] = word
    with pytest.raises(ValueError, match=message):
        _C.sample(torch.ones(1, 1, 4), words, 1)
