"""`run_batched`."""

import threading
from collections import UserDict
from types import SimpleNamespace

import pytest

from nf4fuse import run_batched


@pytest.mark.parametrize("count", range(10))
def test_every_call_gets_a_whole_batch_and_every_prompt_its_result(count):
    prompts, sizes = [f"p{i % 3}" for i in range(count)], []

    def shout(batch):
        sizes.append(len(batch))
        return (prompt.upper() for prompt in batch)

    assert run_batched(shout, prompts, 4) == [prompt.upper() for prompt in prompts]
    assert sizes == [4] * -(-count // 4)


@pytest.mark.parametrize("kind", [dict, UserDict])
def test_padding_in_place_reaches_neither_the_caller_nor_another_row(kind):
    def pad(batch):
        for (prompt,) in batch:
            prompt["ids"].append(0)
        return [prompt["ids"] for (prompt,) in batch]

    prompts = [(kind(ids=[1]),), [kind(ids=[2])]]
    assert run_batched(pad, prompts, 4) == [[1, 0], [2, 0]]
    assert prompts == [({"ids": [1]},), [{"ids": [2]}]]


def test_a_filler_is_no_second_name_for_a_real_request():
    def answer(batch):
        return [request.answers.append("yes") for request in batch]

    run_batched(answer, [request := SimpleNamespace(answers=[])], 3)
    assert request.answers == ["yes"]


def test_prompts_need_no_length_and_no_copy():
    prompts = [None, object(), threading.Lock()]
    assert run_batched(list, prompts, 2) == prompts


def test_wrong_results_and_sizes_are_named():
    with pytest.raises(ValueError, match=r"batch 0 has 2 rows.*got 1 results"):
        run_batched(lambda batch: batch[:1], [1], 2)
    with pytest.raises(TypeError, match="results of batch 0 must be a list, got NoneType"):
        run_batched(lambda batch: None, [1], 2)
    with pytest.raises(ValueError, match="micro_batch_size must be positive, got 0"):
        run_batched(list, [1], 0)
