"""Training batches for the miniature models, and what stock's logits give for them."""

import torch

_IDS = torch.randint(3, 90, (4, 12), generator=torch.Generator().manual_seed(0))


def _batch(ids, real, labelled):
    """`real` and `labelled` have a range of places for each row."""
    places = torch.arange(ids.shape[1])

    def within(ranges):
        return torch.stack([(start <= places) & (places < end) for start, end in ranges])

    labels = ids.masked_fill(~within(labelled), -100)
    return {"input_ids": ids, "labels": labels, "attention_mask": within(real).long()}


def _shared():
    """Two rows are the same, a third leaves them early, and the fourth is a start of theirs."""
    ids = _IDS[:1].repeat(4, 1)
    ids[2, 6:] = _IDS[2, 6:]
    return _batch(ids, [(0, 12), (0, 12), (0, 11), (0, 5)], [(4, 12), (8, 12), (4, 11), (1, 5)])


def _packed():
    positions = torch.tensor([[*range(7), *range(4), 0], [*range(3), *range(9)]])
    labels = _IDS[:2].masked_fill(positions == 0, -100)
    labels[1, 3] = 7  # which the last token of the document before it predicts
    return {"input_ids": _IDS[:2], "labels": labels, "position_ids": positions}


BATCHES = {
    "right": _batch(_IDS[:3], [(0, 12), (0, 7), (0, 9)], [(3, 10), (1, 7), (0, 0)]),
    "left": _batch(_IDS[:3], [(0, 12), (5, 12), (2, 10)], [(1, 12), (6, 12), (7, 10)]),
    "packed": _packed(),
    "shared": _shared(),
}


def expected_logprobs(model, input_ids, labels, temperature=1.0, **inputs):
    """From the model's own logits. Each document of a packed row is called by itself."""
    if "position_ids" in inputs and "attention_mask" not in inputs:
        rows = []
        for ids, positions in zip(input_ids, inputs["position_ids"], strict=True):
            documents = ids.tensor_split((positions == 0).nonzero()[1:, 0])
            parts = [model(input_ids=each[None]).logits[:, -len(each) :] for each in documents]
            rows.append(torch.cat(parts, 1))
        logits = torch.cat(rows)
    else:
        logits = model(input_ids=input_ids, **inputs).logits
    logits = logits[:, -input_ids.shape[1] : -1].float() / temperature
    targets = labels[:, 1:].to(logits.device)
    return -torch.nn.functional.cross_entropy(logits.mT, targets, reduction="none")


def trained(model):
    """In NF4, experts are frozen."""
    named = model.named_parameters()
    return [each for name, each in named if each.requires_grad and "experts" not in name]


def gradients_of(model, values):
    """Of a fixed random combination of the values, as one vector."""
    mix = torch.randn(values.shape, generator=torch.Generator().manual_seed(1)).to(values)
    model.zero_grad()
    (values * mix).sum().backward()
    return torch.cat([each.grad.flatten().cpu() for each in trained(model)])
