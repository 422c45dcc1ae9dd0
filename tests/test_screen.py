"""The screened head: whenever it names a token, the whole head gives that token too."""

import pytest
import torch

from nf4fuse.backends import cpu, program
from nf4fuse.backends.projection import whole_segment
from nf4fuse.backends.sampler import Draw
from problems import DTYPES, run_ops
from sampling_problems import random_draws


def whole_logits(x, weight, bias=None, cap=0.0):
    ops = [program.Projection("x", (whole_segment(weight, bias),), ("raw" if cap else "y",))]
    ops += [program.Softcap("raw", "y", cap)] * bool(cap)
    return run_ops(ops, {"x": x[None]}, {"y": (1, len(x), len(weight))})[0][0]


def screened(x, weight, bias=None, cap=0.0, draws=None):
    """Each token's likeliest successor, or the tokens of those draws."""
    screen = cpu.Screen(weight, bias, cap)
    return screen.sample(x, screen.bound(x), draws or [Draw(slot) for slot in range(len(x))])


def decided(x, weight, bias=None, cap=0.0):
    """Checks the screen's bounds and answers, and gives the share of tokens that got one."""
    found, logits = screened(x, weight, bias, cap), whole_logits(x, weight, bias, cap)
    largest, best = logits.max(1)
    assert not (cpu.Screen(weight, bias, cap).bound(x) < logits).any()
    assert torch.equal(found[found >= 0], best[found >= 0])
    assert largest[found >= 0].isfinite().all()
    return (found >= 0).float().mean().item()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("cap", [0.0, 5.0])
def test_draws_give_the_tokens_of_the_whole_head(cpu_kernels, threads, dtype, cap):
    """Each row has twins that int8 cannot tell from it."""
    threads(3)
    weight = torch.randn(1000, 48).repeat(3, 1) + torch.randn(3000, 48) / 300
    parts = [part.to(dtype) for part in (torch.randn(5, 48) / 4, weight, torch.randn(3000) / 100)]
    draws = random_draws(60, 5, 3000)
    found, expected = screened(*parts, cap, draws), cpu.sample(whole_logits(*parts, cap), draws)
    assert torch.equal(found[found >= 0], expected[found >= 0])
    can_be_screened = [not draw.needs_every_logit and draw.top_k < 3000 for draw in draws]
    assert (found[can_be_screened] >= 0).all()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("N", "K"), [(1, 1), (63, 15), (64, 16), (65, 17), (1000, 576)])
def test_on_both_sides_of_every_edge(cpu_kernels, threads, N, K, dtype):
    threads(3)
    weight, bias = torch.randn(N, K).to(dtype), torch.randn(N).to(dtype)
    for tokens in (1, 4, 5, 33):
        x = torch.randn(tokens, K).to(dtype)
        assert decided(x, weight) == decided(x, weight, bias) == 1
        assert decided(x / K**0.5, weight, bias, cap=30.0) == 1


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_first_of_tied_rows_wins(cpu_kernels, dtype):
    weight = torch.randn(100, 64).to(dtype)
    near = weight * (1 + torch.finfo(dtype).eps * torch.randint(-1, 2, weight.shape))
    for rows in (torch.cat([weight] * 3), torch.cat([near.to(dtype), weight])):
        assert decided(torch.randn(64, 64).to(dtype), rows) == 1


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("cap", [0.0, 5.0, 30.0])
def test_logits_that_only_round_to_a_tie(cpu_kernels, dtype, cap):
    """Their bounds are tight, since the products are exact in int8, and the last is the largest."""
    weight = torch.zeros(640, 32)
    weight[::64, 0], weight[::64, 1] = 127, torch.arange(10)
    x = torch.zeros(200, 32)
    x[:, 0], x[:, 1] = torch.rand(200) / 4, 10 ** (-7 * torch.rand(200) - 1)
    assert decided(x.to(dtype), weight.to(dtype), cap=cap) > 0.5


@pytest.mark.parametrize("K", [16, 576])
def test_a_row_that_wins_by_all_that_int8_drops(cpu_kernels, K):
    """x lies along the winner's rounding error, so its bound is tight. The other row is exact."""
    signs = torch.randn(K).sign()
    signs[0] = 0
    weight = torch.stack([0 * signs, 0.499 * signs])
    weight[:, 0] = 127
    bias = torch.tensor([0.98 * 0.499 * (K - 1), 0])
    weight, bias = torch.cat([weight, weight[:1] * 0]), torch.cat([bias, bias[:1]])
    assert screened(signs[None], weight, bias).tolist() == [1]


def test_a_row_that_wins_by_all_that_rounding_x_drops(cpu_kernels):
    x, weight = torch.full((1, 256), 0.49 / 32767), torch.zeros(2, 256)
    x[0, 0], weight[1, 1:] = 1, 127
    bias = torch.tensor([0.9 * 255 * 127 * 0.49 / 32767, 0])
    assert screened(x, weight, bias).tolist() == [1]


def test_rows_of_zeros_win_where_all_else_is_negative(cpu_kernels):
    weight = torch.rand(200, 48)
    weight[[70, 150]] = 0
    assert screened(-torch.rand(3, 48), weight).tolist() == [70] * 3


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("size", [1e-40, 1e-20, 1e4, 1e11, 1e20, 3e38])
def test_outliers_and_both_ends_of_the_float_range(cpu_kernels, dtype, size):
    x, weight, bias = torch.randn(20, 64), torch.randn(300, 64), torch.randn(300)
    odd_x, odd_weight, odd_bias = x.clone(), weight.clone(), bias.clone()
    odd_x[::2, 5], odd_weight[[3, 200], 7], odd_bias[9] = size, size, -size
    shares = [
        decided(*(part.to(dtype) for part in parts))
        for parts in [
            (odd_x, weight), (x, odd_weight), (odd_x, odd_weight), (x, weight, odd_bias),
            (x * size, weight), (x, weight * size), (x * size, weight / size),
        ]
    ]  # fmt: skip
    assert min(shares[0], shares[3]) >= 0.5


@pytest.mark.parametrize("cap", [0.0, 30.0])
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("part", range(3), ids=["x", "weight", "bias"])
def test_what_is_not_finite_is_left_to_the_whole_head(cpu_kernels, part, value, cap):
    parts = [torch.randn(8, 32), torch.randn(130, 32), torch.randn(130)]
    parts[part].view(-1)[100] = value
    share = decided(*parts, cap)
    if part == 0:
        assert share == 7 / 8
    elif value != value:
        assert share == 0


def test_float16_logits_that_overflow(cpu_kernels):
    x, weight = torch.full((1, 64), 100.0).half(), torch.randn(70, 64).half()
    weight[66] = 100
    assert decided(x, weight) == 0


def test_a_head_of_equal_rows_is_given_up_on():
    assert decided(torch.randn(2, 32), torch.ones(4096, 32)) == 0


@pytest.mark.parametrize(
    ("x", "message"),
    [(torch.ones(1, 31), "does not match the head"), (torch.ones(1, 32, dtype=torch.int32), "x")],
)
def test_the_binding_refuses_another_input(x, message):
    with pytest.raises((ValueError, TypeError), match=message):
        cpu.Screen(torch.ones(4, 32), None, 0.0).bound(x)
