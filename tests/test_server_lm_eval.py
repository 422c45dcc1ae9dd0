"""lm-eval's `local-completions` client gets the scores of its own `hf` back end."""

import pytest

import nf4fuse
import tiny
from serving import serving

lm_eval = pytest.importorskip("lm_eval", reason="needs lm-eval: install nf4fuse[dev]")
QUESTIONS = ["The sky is", "Größer als", "1, 2, 3,", "a", "Is it so?"]


def tasks(model, tokenizer):
    import datasets

    greedy = nf4fuse.generate(model, tokenizer, QUESTIONS, max_new_tokens=1)
    docs = [
        {"question": question, "choices": [" blue", " né", " 4"], "gold": i % 3, "next": "x"}
        | ({"next": made.text} if made.text.isascii() and made.text.strip() else {})
        for i, (question, made) in enumerate(zip(QUESTIONS, greedy, strict=True))
    ]
    common = {
        "custom_dataset": lambda **_: {"test": datasets.Dataset.from_list(docs)},
        "test_split": "test",
        "doc_to_text": "question",
        "target_delimiter": "",
    }
    kinds = {
        "multiple_choice": {"doc_to_choice": "choices", "doc_to_target": "gold"},
        "loglikelihood": {"doc_to_target": "next"},
        "generate_until": {
            "doc_to_target": "next",
            "generation_kwargs": {"until": ["e"], "max_gen_toks": 5},
        },
    }
    return [common | own | {"task": kind, "output_type": kind} for kind, own in kinds.items()]


def responses(backend, arguments, tasks):
    from lm_eval.tasks import TaskManager

    manager = TaskManager(include_defaults=False)
    found = lm_eval.simple_evaluate(
        backend, arguments, tasks, task_manager=manager, batch_size=3, bootstrap_iters=0
    )
    samples = found["samples"].items()
    return {kind: [r for doc in docs for r in doc["filtered_resps"]] for kind, docs in samples}


@pytest.mark.parametrize("adds_start", [False, True], ids=["plain", "bos"])
@pytest.mark.slow
def test_the_scores_are_those_of_the_hf_back_end(tmp_path, adds_start):
    tokenizer = tiny.byte_tokenizer(adds_start)
    tokenizer.save_pretrained(tmp_path)
    tiny.save_llama(tmp_path, vocab_size=tiny.BYTE_VOCABULARY, max_position_embeddings=64)
    model = nf4fuse.load(tmp_path, device_map="cpu")
    stock = {"pretrained": tiny.stock(tmp_path), "tokenizer": tokenizer}
    expected = responses("hf", stock, tasks(model, tokenizer))
    with serving(model, tokenizer, micro_batch_size=4) as client:
        arguments = {"model": str(tmp_path), "base_url": f"{client.base_url}/v1/completions"}
        if adds_start:  # otherwise the client finds the server's tokenizer, and uses that
            arguments |= {"tokenizer_backend": "huggingface", "add_bos_token": True}
        found = responses("local-completions", arguments, tasks(model, tokenizer))
    assert found["generate_until"] == expected["generate_until"]
    for kind in ("multiple_choice", "loglikelihood"):
        assert found[kind] == [(pytest.approx(s, abs=1e-2), flag) for s, flag in expected[kind]]
    assert {flag for _, flag in expected["loglikelihood"]} == {True, False}
