"""`FusedAttention` on every back end, against the same layer written out in float64."""

import copy
import io
import pickle
from dataclasses import dataclass

import pytest
import torch
from torch import nn

import contract
from nf4fuse import FusedAttention, KVCache, NF4Weight, alibi_slopes
from nf4fuse.backends.projection import Norm
from problems import QKV, by_token, random_weight, unfused_qkv

HIDDEN = 64


@dataclass
class Layer:
    """A layer, its input, and its definition."""

    options: dict
    problem: QKV = QKV(6, HIDDEN, batch=2, rotary=None)  # noqa: RUF009

    def __post_init__(self):
        self.x, self.qkv, self.layout = self.problem.inputs()
        self.out = random_weight(48, self.problem.heads * self.problem.head_dim)

    def build(self, backend=None, device="cpu"):
        heads = {name: value for name, value in self.layout.items() if name != "bias"}
        return FusedAttention(self.qkv, self.out, backend=backend, **heads | self.options).to(
            device
        )

    def unfused(self, dtype, mask=None, positions=None):
        get, options = self.options.get, dict(self.layout)
        if get("positions", "rotary") == "rotary":
            R = get("rotary_dim", self.problem.head_dim)
            frequencies = get("inv_freq", get("rope_theta", 1e4) ** -(torch.arange(0, R, 2) / R))
            positions = torch.arange(self.x.shape[1])[None] if positions is None else positions
            angles = positions[..., None] * frequencies.double()
            options |= {"cos": angles.cos(), "sin": angles.sin(), "interleaved": get("interleaved")}
        norms = [get("q_norm"), get("k_norm")]
        options["norms"] = [
            n and Norm(n.weight, getattr(n, "bias", None), n.eps, 0, type(n) is nn.LayerNorm)
            for n in norms
        ]
        heads = unfused_qkv(self.x, self.qkv, options | {"clip": get("clip")}, dtype)
        scoring = {n: get(n) for n in ("causal", "window", "softcap", "scale") if n in self.options}
        if get("positions") == "alibi":
            scoring["alibi_slopes"] = get("alibi_slopes", alibi_slopes(self.problem.heads))
        out = contract.attention(*heads, dtype, mask=mask, **scoring)
        return contract.linear(by_token(out), self.out, None, dtype)


def norm(kind):
    module = kind(16, eps=0.1)
    for parameter in module.parameters():
        parameter.data = torch.linspace(-1, 2, 16)
    return module.requires_grad_(False)


LAYERS = {
    "rotary": ({},),
    "alibi": (
        {"positions": "alibi"},
        QKV(6, HIDDEN, heads=6, kv_heads=6, layout="grouped", rotary=None),
    ),
    "own-slopes": ({"positions": "alibi", "alibi_slopes": torch.tensor([0.3, 0, 1, 0.01])},),
    "no-positions": ({"positions": None, "window": 3, "softcap": 2.0, "scale": 0.4},),
    "partial": ({"rotary_dim": 4, "interleaved": True, "rope_theta": 50.0, "clip": 1.0},),
    "norms": (
        {
            "q_norm": norm(nn.RMSNorm),
            "k_norm": norm(nn.LayerNorm),
            "inv_freq": torch.linspace(0.1, 2, 8),
        },
    ),
    "bfloat16": ({}, QKV(6, HIDDEN, torch.bfloat16, nested=True, layout="concat", rotary=None)),
}


def in_steps(layer, x, cache, steps=(3, 2, 1)):
    return torch.cat([layer(part, cache=cache) for part in x.split(steps, 1)], 1)


@pytest.mark.parametrize("name", LAYERS)
def test_in_steps_through_its_cache(backend, name):
    case = Layer(*LAYERS[name])
    layer = case.build(*backend)
    out = in_steps(layer, case.x.to(backend.device), layer.new_cache(), (5, 1))
    contract.assert_accurate(out, case.unfused)
    if backend.name == "cpu":
        assert torch.equal(layer(case.x), out)


def test_not_causal(backend):
    case = Layer({"causal": False})
    contract.assert_accurate(case.build(*backend)(case.x.to(backend.device)), case.unfused)


@pytest.mark.parametrize("positions", ["rotary", "alibi"])
def test_left_padding(backend, positions):
    case = Layer({"positions": positions})
    layer, x = case.build(*backend), case.x.to(backend.device)
    mask = torch.tensor([[0, 0, 0, 1, 1, 1], [1] * 6], device=backend.device)
    ids, cache = (mask.cumsum(1) - 1).clamp(min=0), layer.new_cache()
    steps = [
        layer(x[:, a:b], mask=mask[:, :b], position_ids=ids[:, a:b], cache=cache)
        for a, b in ((0, 5), (5, 6))
    ]
    out, full = torch.cat(steps, 1), mask.bool()[:, None, None]
    contract.assert_accurate(out, lambda dtype: case.unfused(dtype, full, ids.cpu()))
    if backend.name == "cpu":
        assert torch.equal(out[:1, 3:], layer(x[:1, 3:]))
        assert torch.equal(out, layer(x, mask=full, position_ids=ids))


@pytest.mark.parametrize("length", [int, torch.tensor])
def test_the_callers_own_cache(backend, length):
    """Megatron keeps [tokens, batch, heads, head_dim]."""
    case, memory = Layer({}), torch.full((2, 9, 2, 2, 16), torch.nan, device=backend.device)
    layer, x = case.build(*backend), case.x.to(backend.device)
    keys, values = memory.permute(0, 2, 3, 1, 4)
    first = layer(x[:, :5], cache=KVCache(keys, values))
    start = length(5) if length is int else length(5, device=backend.device)
    cache, mask = KVCache(keys, values, start), torch.ones(2, 9, device=backend.device).bool()
    last = layer(x[:, 5:], cache=cache, mask=mask)
    contract.assert_accurate(torch.cat([first, last], 1), case.unfused)
    assert cache.length == 6 and (length is int or cache.length is start)
    assert memory[:, :6].isfinite().all() and memory[:, 6:].isnan().all()


def test_a_cache_grows_without_copying_at_each_step():
    layer, x = Layer({}).build(), torch.randn(1, 100, HIDDEN)
    cache, steps, buffers = layer.new_cache(), [], []
    for i, token in enumerate(x.split(1, 1)):
        with torch.inference_mode(i < 2):
            steps.append(layer(token, cache=cache))
        buffers.append(cache.keys)
    assert torch.equal(torch.cat(steps, 1), layer(x))
    assert len({keys.data_ptr() for keys in buffers}) == 4
    cache.length = 40
    assert torch.equal(layer(x[:, 40:41], cache=cache), steps[40])


@pytest.mark.parametrize("own", [False, True])
def test_a_full_cache_names_its_size_and_loses_nothing(own):
    case = Layer({})
    layer, x = case.build(), case.x
    cache = layer.new_cache(max_length=6) if own else KVCache(*torch.empty(2, 2, 2, 6, 16))
    layer(x[:, :5], cache=cache)
    with pytest.raises(ValueError, match="full: it holds 5 of 6 tokens, and got 2 more"):
        layer(x[:, :2], cache=cache)
    with pytest.raises(ValueError, match="mask must have shape"):
        layer(x[:, 5:], cache=cache, mask=torch.ones(2, 1).bool())
    layer.window = 0
    with pytest.raises(ValueError, match="window"):
        layer(x[:, 5:], cache=cache)
    layer.window = None
    assert torch.equal(layer(x[:, 5:], cache=cache), layer(x)[:, 5:])


@pytest.mark.parametrize(("B", "T"), [(0, 3), (2, 0)])
def test_empty(B, T):
    layer = Layer({}).build()
    assert layer(torch.ones(B, T, HIDDEN), cache=layer.new_cache()).shape == (B, T, 48)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_angles_are_never_rounded_to_16_bits(dtype):
    eye = NF4Weight.quantize(torch.eye(2))
    layer = FusedAttention([eye] * 3, eye, num_heads=1).to(dtype)
    x, cache = torch.tensor([[[1, 0], [1, 0]]], dtype=dtype), layer.new_cache()
    with torch.autocast("cpu", torch.bfloat16):
        layer(x, position_ids=torch.tensor([[256, 257]]), cache=cache)
    expected = [-0.0398, -0.9992, 0.8193, -0.5734]
    assert cache.keys[0, 0, :2].flatten().tolist() == pytest.approx(expected, abs=4e-3)


@pytest.mark.parametrize("cached", [False, True])
def test_gradients(cached):
    case = Layer({"q_norm": norm(nn.RMSNorm).requires_grad_()})
    layer, leaves = case.build(), [case.x.requires_grad_(), case.options["q_norm"].weight]
    out = in_steps(layer, case.x, layer.new_cache()) if cached else layer(case.x)
    contract.assert_gradients([out], lambda dtype: [case.unfused(dtype)], leaves)


@pytest.mark.parametrize("own", [False, True])
def test_a_cache_passes_between_modes_and_is_used_again(own):
    layer, x = dense_layer()[1], torch.randn(2, 6, HIDDEN)
    cache = layer.new_cache(6) if own else KVCache(*torch.empty(2, 2, 2, 6, 16))
    for _ in range(2):
        cache.length, steps = 0, []
        for i, token in enumerate(x.split(1, 1)):
            with torch.set_grad_enabled(i not in (0, 3)):
                steps.append(layer(token, cache=cache))
        torch.testing.assert_close(torch.cat(steps, 1), layer(x), rtol=0, atol=2e-4)
        torch.cat(steps, 1).sum().backward()


@pytest.mark.parametrize("positions", ["rotary", "alibi"])
@pytest.mark.parametrize("assign", [False, True])
def test_a_layer_made_on_the_meta_device(positions, assign):
    layer, x = dense_layer(positions=positions)[1], torch.randn(1, 4, HIDDEN)
    with torch.device("meta"):
        other = dense_layer(positions=positions)[1]
    other = other if assign else other.to_empty(device="cpu")
    other.load_state_dict(layer.state_dict(), assign=assign)
    assert torch.equal(other(x), layer(x))


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def dense_layer(**options):
    linears = [nn.Linear(HIDDEN, rows) for rows in (64, 32, 32, HIDDEN)]
    return linears, FusedAttention(linears[:3], linears[3], num_heads=4, num_kv_heads=2, **options)


def test_a_dense_layer_is_quantized_and_keeps_its_bias():
    (linears, layer), x = dense_layer(positions=None), torch.randn(1, 4, HIDDEN)

    def unfused(dtype):
        def apply(linear, x):
            return contract.linear(x, NF4Weight.quantize(linear.weight), linear.bias, dtype)

        heads = [apply(linear, x).unflatten(2, (-1, 16)).transpose(1, 2) for linear in linears[:3]]
        return apply(linears[3], by_token(contract.attention(*heads, dtype)))

    contract.assert_accurate(layer(x), unfused)


@pytest.mark.parametrize("nested", [False, True])
def test_the_state_dict_is_that_of_bitsandbytes(bnb, nested):
    def linear4bit(rows):
        return bnb.nn.Linear4bit(HIDDEN, rows, compress_statistics=nested, quant_type="nf4").to(
            "cpu"
        )

    theirs, x = (
        nn.ModuleDict({"qkv": linear4bit(192), "out": linear4bit(64)}),
        torch.randn(1, 3, 64),
    )
    layer = FusedAttention(theirs.qkv, theirs.out, num_heads=4)
    assert layer.qkv.packed.data_ptr() == theirs.qkv.weight.data_ptr()
    assert layer.state_dict().keys() == theirs.state_dict().keys()

    other = FusedAttention(nn.Linear(64, 192), nn.Linear(64, 64), num_heads=4)
    other.load_state_dict(theirs.state_dict())
    assert torch.equal(other(x), layer(x))
    saved = {key[7:]: value for key, value in layer.out.state_dict().items() if "weight." in key}
    state = bnb.functional.QuantState.from_dict(saved, "cpu")
    values = bnb.functional.dequantize_4bit(layer.out.state_dict()["weight"], state)
    assert torch.equal(values, NF4Weight.from_bitsandbytes(theirs.out).dequantize())


def through_a_file(layer):
    file, other = io.BytesIO(), dense_layer(positions="alibi")[1]
    torch.save(layer.state_dict(), file)
    other.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    return other


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer)), through_a_file]
)
def test_a_copy_gives_the_same_bits(clone):
    layer, x = dense_layer(positions="alibi")[1], torch.randn(1, 4, HIDDEN)
    assert torch.equal(clone(layer)(x), layer(x))


@pytest.mark.parametrize("positions", ["rotary", "alibi"])
def test_to_a_dtype_rounds_no_scale_and_to_a_device_moves_all(positions):
    case = Layer({"positions": positions}, QKV(6, HIDDEN, nested=True, heads=12, rotary=None))
    expected = case.build()(case.x)
    assert torch.equal(case.build().half().double().float()(case.x), expected)
    assert all(buffer.is_meta for buffer in case.build().to("meta").buffers())


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda d: d.pop("out.weight.absmax"), "out.weight as NF4: 'weight.absmax' is missing"),
        (lambda d: d.update({"out.weight": d["out.weight"][:5]}), "packed must have 2048 elements"),
        (
            lambda d: d.update(
                {k.replace("qkv.1", "out"): v for k, v in d.items() if "qkv.1" in k}
            ),
            r"shape must be \(64, 64\)",
        ),
        (
            lambda d: [d.pop(key) for key in list(d) if key.startswith("out.w")],
            "Missing.*out.weight",
        ),
    ],
)
def test_a_damaged_state_dict_is_named(damage, message):
    layer = dense_layer()[1]
    damage(state := layer.state_dict())
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict(state)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"qkv": torch.ones(192, 64)}, "qkv must be an nn.Linear.*got Tensor"),
        ({"qkv": [nn.Linear(64, 64)] * 2}, "triple, got 2 items"),
        ({"out": nn.Linear(32, 64)}, r"out must take 64 features.*\(64, 32\)"),
        ({"out": Doubling(64, 64)}, "out is a Doubling, whose own forward"),
        ({"num_heads": 5}, "num_heads=5"),
        ({"positions": "learned"}, "positions must be.*'learned'"),
        ({"positions": "alibi", "rotary_dim": 8}, "need positions='rotary'"),
        ({"alibi_slopes": torch.ones(4)}, "needs positions='alibi'"),
        ({"rotary_dim": 18}, "rotary_dim.*18"),
        ({"inv_freq": torch.ones(16)}, r"inv_freq must have shape \(8,\)"),
        ({"window": -1}, "window must be positive"),
        ({"clip": 0}, "clip must be positive"),
        ({"q_norm": nn.Identity()}, "q_norm must be.*Identity"),
        ({"k_norm": nn.RMSNorm(64)}, r"norm's weight must have shape \(16,\), got \(64,\)"),
        ({"backend": "gpu"}, "backend must be.*'gpu'"),
    ],
)
def test_a_bad_layer_is_refused_at_once(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        FusedAttention(
            **{"qkv": nn.Linear(64, 192), "out": nn.Linear(64, 64), "num_heads": 4} | change
        )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda: {"x": torch.ones(6, 64)}, r"x must have shape.*\(6, 64\)"),
        (lambda: {"mask": torch.ones(2, 6)}, "mask must have dtype.*float32"),
        (lambda: {"mask": torch.ones(6, 6).bool()}, r"mask must have shape \[2, 6\].*\(6, 6\)"),
        (lambda: {"position_ids": torch.arange(6)}, r"position_ids must have shape.*\(6,\)"),
        (lambda: {"cache": []}, "cache must be a KVCache.*list"),
        (lambda: {"cache": KVCache(*torch.ones(2, 3, 2, 9, 16))}, r"hold \[2, 2, capacity, 16\]"),
        (lambda: {"cache": KVCache(*torch.ones(2, 2, 2, 9, 16).half())}, "got.*float16"),
        (
            lambda: {"cache": KVCache(*torch.ones(2, 1, 2, 9, 16).expand(2, 2, -1, -1, -1))},
            "expanded",
        ),
        (lambda: {"cache": KVCache(*[torch.ones(2, 2, 9, 16)] * 2)}, "the same one twice"),
        (lambda: {"cache": KVCache(*torch.ones(2, 2, 2, 9, 16), 10)}, "from 0 to 9, got 10"),
        (lambda: {"cache": KVCache(torch.ones(2, 2, 9, 16))}, "values must be a tensor"),
    ],
)
def test_a_bad_call_is_named(change, message):
    case = Layer({})
    with pytest.raises((TypeError, ValueError), match=message):
        case.build()(**{"x": case.x} | change())
