"""`pack` and `unpack`."""

import copy
import io
import random
import re

import numpy as np
import pytest
import torch

import packer_twin
from nf4fuse import _C, pack


def as_lists(packed):
    tensors = [(b.input_ids, b.attention_mask, b.position_ids) for b in packed]
    assert all(tensor.dtype == torch.int64 for three in tensors for tensor in three)
    return [
        (*(t.tolist() for t in three), b.indices) for three, b in zip(tensors, packed, strict=True)
    ]


def of_lengths(*lengths):
    return [[index + 1] * length for index, length in enumerate(lengths)]


def cost(packed):
    return sum(batch.input_ids.numel() for batch in packed)


@pytest.mark.parametrize("limits", [[], ["micro_batch_size"], ["token_budget"]], ids=str)
def test_it_equals_its_twin(limits):
    for seed in range(150):
        rng = random.Random(seed)
        longest, multiple = rng.choice([1, 3, 12, 40, 300]), rng.choice([1, 1, 4, 7])
        lengths = [rng.randint(1, longest) for _ in range(rng.randint(0, 70))]
        prompts = [rng.choices(range(2**40), k=length) for length in lengths]
        choices = {"micro_batch_size": rng.randint(1, 9)}
        choices["token_budget"] = rng.randint(longest + multiple, 12 * longest + multiple)
        options = {name: choices[name] for name in limits}
        options |= {"side": rng.choice(["left", "right"]), "pad_id": rng.randint(0, 5)}
        before = copy.deepcopy(prompts)

        packed = pack(prompts, multiple_of=multiple, **options)
        assert as_lists(packed) == packer_twin.pack(prompts, multiple_of=multiple, **options), seed
        assert packed.padding == pytest.approx(1 - sum(lengths) / cost(packed) if lengths else 0)
        rows = [zip(b.input_ids, b.attention_mask.bool(), strict=True) for b in packed]
        assert packed.unpack([ids[real].tolist() for ids, real in b] for b in rows) == before
        assert prompts == before


def test_no_partition_beats_the_grouping():
    for seed in range(200):
        rng = random.Random(seed)
        prompts = of_lengths(*(rng.randint(1, 12) for _ in range(rng.randint(1, 7))))
        size, budget, multiple = rng.randint(1, 4), rng.randint(12, 40), rng.choice([1, 1, 3])
        shapes = [
            [(len(g), packer_twin.width_of([prompts[i] for i in g], multiple)) for g in groups]
            for groups in packer_twin.partitions(len(prompts))
        ]
        within = [s for s in shapes if all(rows * width <= budget for rows, width in s)]
        packed = pack(prompts, token_budget=budget, multiple_of=multiple)
        assert (len(packed), cost(packed)) == min(
            (len(s), sum(r * w for r, w in s)) for s in within
        )
        fitting = [s for s in shapes if all(rows <= size for rows, _ in s)]
        least = min(sum(size * width for _, width in s) for s in fitting)
        assert cost(pack(prompts, size, multiple_of=multiple)) == least


def test_cases_that_ascending_order_and_greedy_filling_get_wrong():
    assert cost(pack(of_lengths(100, 100, 1), 2)) == 202
    assert cost(pack(of_lengths(10, 5, 5), token_budget=20)) == 20


def test_lengths_of_three_bytes_are_sorted():
    packed = pack(of_lengths(255, 65536, 256, 65537, 1, 256), 1)
    assert [batch.indices for batch in packed] == [[3], [1], [2], [5], [0], [4]]


@pytest.mark.parametrize(
    ("count", "batches", "fillers"), [(0, 0, 0), (1, 1, 3), (4, 1, 0), (5, 2, 3), (8, 2, 0)]
)
def test_batches_and_fillers(count, batches, fillers):
    packed = pack(of_lengths(*[2] * count), 4)
    assert [len(batch.input_ids) for batch in packed] == [4] * batches
    assert sum(4 - len(batch.indices) for batch in packed) == fillers


def test_the_mask_ignores_a_pad_id_that_is_a_real_token():
    (batch,) = pack([[2, 5, 2], [7]], pad_id=2)
    assert batch.input_ids.tolist() == [[2, 5, 2], [2, 2, 7]]
    assert batch.attention_mask.tolist() == [[1, 1, 1], [0, 0, 1]]
    assert batch.position_ids.tolist() == [[0, 1, 2], [0, 0, 0]]


def test_duplicates_get_a_result_each_and_missing_results_are_an_error():
    packed = pack([[1], [2, 2], [1]], 2)
    assert packed.unpack([["b", "a"], torch.tensor([3, 4])]) == ["a", "b", 3]
    with pytest.raises(ValueError, match=r"batch 1 has 2 rows.*got 1 results"):
        packed.unpack([[1, 2], [3]])
    with pytest.raises(ValueError, match="there are 2 batches, and results for 1"):
        packed.unpack([[1, 2]])
    with pytest.raises(TypeError, match="results of batch 0 must be a list, got dict"):
        packed.unpack([{"a": 1, "b": 2}] * 2)


def test_it_is_a_sequence_whose_tensors_are_its_own():
    packed = pack(of_lengths(*[1000] * 99, 1), 1)
    assert packed[-1].indices == [99]
    assert [batch.indices for batch in packed[1:5:2]] == [[1], [3]]
    with pytest.raises(IndexError, match="100 batches, so none is number 100"):
        packed[100]
    packed[0].input_ids[0, 0] = 7
    assert packed[0].input_ids[0, 0] == 7
    torch.save(packed[-1].input_ids, file := io.BytesIO())
    assert file.tell() < 4000


ROWS = [[3, 1, 4], [1, 5, 9]]
FORMS = {
    "tuples": lambda: tuple(map(tuple, ROWS)),
    "generator": lambda: iter(ROWS),
    "matrix": lambda: torch.tensor(ROWS, dtype=torch.int32),
    "columns": lambda: np.asfortranarray(ROWS),
    "backwards": lambda: [np.array(row[::-1])[::-1] for row in ROWS],
    "mixed": lambda: [torch.tensor(ROWS[0]), range(1, 10, 4)],
    "scalars": lambda: [list(np.array(ROWS[0])), list(torch.tensor(ROWS[1]))],
    "nested": lambda: torch.nested.nested_tensor(ROWS, layout=torch.jagged),
} | {name: lambda name=name: np.array(ROWS, name) for name in ("u1", "u2", "u8", ">i8", "O")}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_ids(form):
    assert as_lists(pack(FORMS[form]())) == packer_twin.pack(ROWS)


def test_strings_go_through_the_tokenizer():
    from tiny import byte_tokenizer

    tokenizer = byte_tokenizer(adds_start=True)
    expected = packer_twin.pack([tokenizer("é").input_ids, [5], tokenizer("abc").input_ids], 2)
    assert as_lists(pack(["é", [5], "abc"], 2, tokenizer=tokenizer)) == expected
    for bad, message in [
        ("", "is empty"),
        ("a\ud800", "must be valid UTF-8"),
        ([259], "has the id"),
    ]:
        with pytest.raises(ValueError, match=f"prompt 1 {message}"):
            pack(["a", bad], tokenizer=tokenizer)


@pytest.mark.parametrize(
    ("prompt", "error", "message"),
    [
        ([], ValueError, "is empty"),
        (torch.tensor([]), ValueError, "is empty"),
        ([1, -2], ValueError, "has the id -2 at position 1, which is negative"),
        (np.array([-1], np.int32), ValueError, "has the id -1"),
        ([2**63], ValueError, f"has the id {2**63} at position 0, which is past int64"),
        (np.array([2**63], np.uint64), ValueError, f"has the id {2**63}"),
        ([1 << 20000], ValueError, "has the id of 20001 bits"),
        ([1.0], TypeError, "has 1.0 at position 0, which is not an integer"),
        ([True], TypeError, "has True"),
        ([None], TypeError, "has None"),
        ([[1]], TypeError, "has [1]"),
        (np.array([1.0]), TypeError, "has 1.0"),
        (torch.tensor([True]), TypeError, "has True"),
        (np.ma.array([1], mask=[True]), TypeError, "has None"),
        (torch.ones(2, dtype=torch.bfloat16), TypeError, "must hold integers"),
        (torch.ones(2, dtype=torch.int64, device="meta"), TypeError, "is a tensor that cannot"),
        (np.ones((1, 2), int), ValueError, "must have one dimension, got shape (1, 2)"),
        ("text", TypeError, "is a string, so it needs a tokenizer"),
        (b"text", TypeError, "must be a string or a list of ids, got b'text'"),
        (7, TypeError, "must be a string or a list of ids, got 7"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_bad_prompt_is_named(prompt, error, message):
    with pytest.raises(error, match=re.escape(f"prompt 1 {message}")):
        pack([[1, 2, 3], prompt])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompts": "abc"}, "prompts must be a list, got str"),
        ({"prompts": {"input_ids": [[1]]}}, "prompts must be a list, got dict"),
        ({"micro_batch_size": 0}, "micro_batch_size must be positive, got 0"),
        ({"micro_batch_size": 2.0}, "micro_batch_size must be an integer, got 2.0"),
        ({"micro_batch_size": 2**70}, "micro_batch_size must be at most 2**31"),
        ({"token_budget": 4}, "prompt 1 has 5 tokens, past the token budget of 4"),
        ({"token_budget": 7, "multiple_of": 8}, "its batch has 1 x 8, past the token budget of 7"),
        ({"token_budget": 9, "micro_batch_size": 2}, "its batch has 2 x 5, past"),
        ({"pad_id": -1}, "pad_id must be from 0"),
        ({"pad_id": None}, "pad_id must be an integer, got None"),
        ({"side": "top"}, "got 'top'"),
        ({"micro_batch_size": 2**31, "multiple_of": 2**31}, "at most 2**31 padded tokens"),
        ({"prompts": [[1] * 10**5] * 10**5}, "needs at least 10000000000"),
        ({"prompts": [range(2**40)]}, "at most 2**31 padded tokens"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        pack(**{"prompts": of_lengths(1, 5)} | options)


def test_a_prompt_that_changes_under_the_packer_is_not_read_out_of_bounds():
    victim = [np.int64(1), 2, 3]  # plain lists are all read before any Python code runs

    class Meddler(list):
        def __iter__(self):
            victim.clear()
            return super().__iter__()

    with pytest.raises(ValueError, match="prompt 1 changed"):
        pack([Meddler([1]), victim])


@pytest.mark.parametrize("options", [{}, {"micro_batch_size": 7}, {"token_budget": 300}], ids=str)
def test_threads_share_a_long_list(options):
    rng = random.Random(0)
    prompts = [rng.choices(range(99), k=rng.randint(1, 30)) for _ in range(1500)]
    expected = packer_twin.pack(prompts, **options)
    prompts[700] = np.array(prompts[700])
    assert as_lists(pack(prompts, **options)) == expected
    prompts[1400][0] = prompts[300][0] = -1
    with pytest.raises(ValueError, match="prompt 300 has the id -1"):
        pack(prompts, **options)


def test_the_binding_checks_for_itself():
    for lengths, size, multiple in [([0], 1, 1), ([2**40], 1, 1), ([1], -1, 1), ([1], 1, 0)]:
        with pytest.raises(ValueError, match="out of range"):
            _C.Plan(np.array(lengths), size, 0, multiple)
    with pytest.raises(ValueError, match="do not match"):
        _C.Plan(np.array([1]), 0, 0, 1).fill((), print, 9, 0, True, 1)
    with pytest.raises(ValueError, match="too large"):
        _C.Plan(np.array([2]), 2**31, 0, 1).fill(([1, 2],), print, 9, 0, True, 1)
