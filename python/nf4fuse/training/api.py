"""`token_logprobs`."""

import torch
from torch import Tensor, nn

from ..checks import real
from ..engine.model import Model
from .batch import Batch
from .choice import choose
from .plain import score_plainly
from .scores import LOG_PROBS, Request


def token_logprobs(
    model: nn.Module,
    input_ids: Tensor,
    labels: Tensor,
    *,
    attention_mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    temperature: float = 1.0,
) -> Tensor:
    """The log-probability of each of `labels[:, 1:]`, with gradients.

    A patched model of a fused family computes no padding, a start that rows share only once, and
    logits only where there is a label. Any other causal model is called.

    Args:
        input_ids, labels: [B, T]. A label of -100 is none.
        attention_mask: [B, T], with 0 for padding.
        position_ids: [B or 1, T]. Without a mask, a jump in them starts a new document, which
            sees no earlier one.
        temperature: divides the logits.

    Returns:
        [B, T - 1] in float32, with 0 where there is no label.
    """
    request = Request(temperature=real("temperature", temperature, positive=True))
    known = Model(model)
    batch = Batch(known, input_ids, labels, attention_mask, position_ids)
    if not batch.is_labelled.any():
        return batch.spread(no_logprobs(known))
    fused = choose(known, batch)
    scores = fused.score(batch, request).scores if fused else score_plainly(known, batch, request)
    return batch.spread(scores[LOG_PROBS])


def no_logprobs(model: Model) -> Tensor:
    """The empty result of a batch with no label. Trained parameters get zeros, as DDP needs."""
    trained = [each for each in model.module.parameters() if each.requires_grad]
    nothing = [each.flatten()[:0].to(model.device, torch.float32) for each in trained]
    return torch.cat([torch.zeros(0, device=model.device), *nothing])
