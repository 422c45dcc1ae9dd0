"""The accuracy contract, and an oracle that shares no code with the package."""

import torch

from nf4fuse.nf4 import CODES

RMS_LIMIT = 3e-4  # of the output's RMS
WORST_LIMIT = 1e-3  # of the largest value in the row


def decode(weight):
    """The float32 matrix that the format defines."""
    N, K = weight.shape
    index = torch.arange(N * K)
    byte = weight.packed.cpu()[index // 2].long()
    scales = weight.absmax.cpu()
    if weight._nested:
        groups, table, offset = (part.cpu() for part in weight._nested)
        scales = table[scales.long()] * groups[torch.arange(len(scales)) // 256] + offset
    codes = torch.tensor(CODES)[torch.where(index % 2 == 0, byte // 16, byte % 16)]
    return (codes * scales[index // weight.blocksize]).view(N, K)


def linear(x, weight, bias, dtype):
    """Unfused PyTorch in `dtype`. In float64 it is the oracle."""
    bias = None if bias is None else bias.cpu().to(dtype)
    return torch.nn.functional.linear(x.cpu().to(dtype), decode(weight).to(dtype), bias)


def rotate(y, cos, sin, interleaved):
    """y: [B, heads, T, D]. cos, sin: [B or 1, T, pairs]."""
    cos, sin = cos.cpu().to(y.dtype)[:, None], sin.cpu().to(y.dtype)[:, None]
    pairs = torch.arange(cos.shape[-1])
    first, second = (2 * pairs, 2 * pairs + 1) if interleaved else (pairs, pairs + len(pairs))
    out = y.clone()
    out[..., first] = y[..., first] * cos - y[..., second] * sin
    out[..., second] = y[..., second] * cos + y[..., first] * sin
    return out


def normalise(y, norm):
    if norm is None:
        return y
    if len(norm.weight) != y.shape[-1]:  # over all heads
        joined = normalise(y.transpose(1, 2).flatten(2), norm)
        return joined.unflatten(2, (y.shape[1], -1)).transpose(1, 2)
    weight = norm.offset + norm.weight.to(y.dtype)
    if norm.centers:
        return torch.layer_norm(y, weight.shape, weight, norm.bias.to(y.dtype), norm.eps)
    return torch.rms_norm(y, weight.shape, weight, norm.eps)


def attention(q, k, v, dtype, **options):
    """With repeated keys and the whole score matrix, in `dtype`."""
    options = {name: x.cpu() if torch.is_tensor(x) else x for name, x in options.items()}
    (_, H, T, D), S, get = q.shape, k.shape[2], options.get
    length = int(get("kv_length", S))
    q = q.cpu().to(dtype)
    k, v = (x.cpu().to(dtype)[:, :, :length].repeat_interleave(H // x.shape[1], 1) for x in (k, v))
    ahead = torch.arange(length) - torch.arange(length - T, length)[:, None]
    scores = q @ k.mT * get("scale", D**-0.5)
    if get("softcap"):
        scores = (scores / options["softcap"]).tanh() * options["softcap"]
    if get("alibi_slopes") is not None:
        scores = scores + (options["alibi_slopes"].double()[:, None, None] * ahead).to(dtype)
    if get("bias") is not None:
        scores = scores + options["bias"].expand(*q.shape[:3], S)[..., :length].to(dtype)
    visible = (ahead <= 0 if get("causal", True) else ahead < T) & (ahead > -get("window", 2**40))
    if get("mask") is not None:
        visible = visible & options["mask"].expand(*q.shape[:3], S)[..., :length]
    sees = visible.any(-1, keepdim=True)
    scores = scores.masked_fill(~visible & sees, -torch.inf)
    if get("sinks") is not None:
        sinks = options["sinks"].to(dtype)[:, None, None].expand(*q.shape[:3], 1)
        scores = torch.cat([scores, sinks], 3)
    return (scores.softmax(-1)[..., :length] * sees) @ v.nan_to_num()


def errors(actual, exact):
    """The two measures of the contract. The last axis is a row."""
    error = actual.cpu().double() - exact
    tiny = torch.finfo(torch.float64).tiny
    rms = error.norm() / exact.norm().clamp(min=tiny)
    worst = (error.abs().amax(-1) / exact.abs().amax(-1).clamp(min=tiny)).max()
    return rms.item(), worst.item()


def assert_accurate(actual, unfused):
    """`unfused(dtype)` computes the same thing in plain PyTorch."""
    exact = unfused(torch.float64)
    assert actual.shape == exact.shape
    own_rms = own_worst = 0
    if actual.dtype is not torch.float32:
        own_rms, own_worst = errors(unfused(actual.dtype), exact)
    rms, worst = errors(actual, exact)
    assert rms <= 2 * own_rms + RMS_LIMIT, f"RMS error {rms:.2e}"
    assert worst <= 2 * own_worst + WORST_LIMIT, f"worst error {worst:.2e}"


def gradients(outputs, leaves, create_graph=False):
    """Of a fixed random combination of the outputs."""
    generator = torch.Generator().manual_seed(1)
    mixes = [torch.randn(out.shape, generator=generator).bfloat16().to(out) for out in outputs]
    return torch.autograd.grad(outputs, leaves, mixes, create_graph=create_graph)


def assert_gradients(outputs, unfused, leaves):
    for i, gradient in enumerate(gradients(outputs, leaves)):
        assert gradient.dtype is leaves[i].dtype
        assert_accurate(gradient, lambda dtype, i=i: gradients(unfused(dtype), leaves)[i].to(dtype))
