"""The arithmetic of tensor parallelism, which needs no second process."""

import itertools
import json

import pytest
import torch

from nf4fuse import NF4Weight
from nf4fuse.hf.splitting.shares import Cut, split_evenly, split_heads


@pytest.mark.parametrize("D", [16, 64, 80, 96, 128])
def test_every_head_is_on_one_rank_with_its_kv_head(D):
    for group, G, count in itertools.product((1, 2, 3, 8, 71), (1, 2, 3, 8), (2, 3, 4, 8)):
        shares = split_heads(group * G, G, D, count)
        assert shares or D % 32 or group * G < count
        if shares:
            assert len(shares) == count
            assert [head for own in shares for head in own.queries] == list(range(group * G))
            for queries, kv in shares:
                assert sorted({head // group for head in queries}) == list(kv) != []
                assert len(queries) * D % 32 == len(queries) % len(kv) == 0


@pytest.mark.parametrize(
    ("width", "count", "sizes"),
    [(11008, 8, {1344, 1408}), (192, 2, {96}), (128, 3, {32, 64}), (64, 3, None), (100, 2, None)],
)
def test_small_blocks_are_taken_only_where_they_pay(width, count, sizes):
    runs = split_evenly(width, 1, count)
    assert (runs and set(map(len, runs))) == sizes


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(("K", "blocksize"), [(256, 64), (160, 64), (192, 256)])
@pytest.mark.parametrize("columns", [range(64, 128), range(32, 160), None])
def test_a_share_has_the_very_values_of_the_whole(bnb, K, blocksize, nested, columns):
    options = {"blocksize": blocksize, "compress_statistics": nested, "quant_type": "nf4"}
    parameter = bnb.nn.Params4bit(torch.randn(150, K), **options).to("cpu")
    whole = NF4Weight._of_parameter(parameter, (150, K))
    cut = Cut((range(3, 9), range(101, 150)), columns or range(K))
    expected = whole.dequantize()[[*cut.rows[0], *cut.rows[1]]][:, list(cut.columns)]
    assert torch.equal(cut.of_nf4(whole).dequantize(), expected)


def test_the_memory_of_llama_2_70b():
    import tiny
    from nf4fuse.cli import memory

    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}
    config = tiny.transformers.LlamaConfig(num_attention_heads=64, num_key_value_heads=8, **sizes)
    model = memory.empty_model(config, torch.float16)
    blocks = 80 * 8192 * (2 * 8192 + 2 * 1024 + 3 * 28672) * 9 // 16
    others, cache = 2 * 8192 * (2 * 32000 + 161), 4096 * 80 * 2 * 1024 * 2
    assert memory.needed(model, 4096, 1) == (blocks + others, cache)
    assert memory.needed(model, 4096, 2) == (blocks // 2 + others, cache // 2)


def test_throughput_gives_the_memory_or_says_why_not(tmp_path, capsys):
    import tiny
    from nf4fuse.cli import main

    tiny.config("llama", max_position_embeddings=256).save_pretrained(tmp_path)
    arguments = ["throughput", str(tmp_path), "--device", "cpu", "--seconds", "0.01"]
    assert main([*arguments, "--json"]) == 0
    one, two, four, _ = json.loads(capsys.readouterr().out)["memory"]
    assert one["cache_bytes"] == 2 * two["cache_bytes"] == 256 * 2 * 2 * 32 * 4
    assert "cannot be split over 4 ranks" in four["refused"]
    assert main([*arguments, "--tensor-parallel", "2"]) == 0
    assert capsys.readouterr().out.splitlines()[-1].startswith("  each of 2  137kB")
