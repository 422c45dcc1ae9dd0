"""What a back end says of itself, so that no caller has to ask which one it has."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from .sampler import Draw


class Screen(Protocol):
    """Samples from cap(x @ weight.T + bias) without reading all of the weight."""

    def bound(self, x: Tensor) -> Tensor:
        """Close upper bounds of the logits of x, which is [slots, K]."""

    def sample(self, x: Tensor, bounds: Tensor, draws: Sequence[Draw]) -> Tensor:
        """The tokens that the logits themselves give, or UNDECIDED where it takes all of those."""


class Traits(NamedTuple):
    name: str
    is_batch_invariant: bool = False  # a row's bits depend on nothing but the row
    is_plain_torch: bool = False  # so autograd and tracers can follow each of its steps
    is_on_trial: bool = False  # our tests have not run on its hardware, so first use checks it
    checks_attention: bool = False  # it validates any 4-D tensors that `attend` is given
    compiles: bool = False  # its kernels, for each size of step; so it pads steps and warms up
    is_faster_in_16_bits: bool = False  # so training follows autocast there
    widest_head: int | None = None
    # Given a dense head, its bias and its softcap or 0. None if the head is too wide.
    new_screen: Callable[[Tensor, Tensor | None, float], Screen | None] | None = None
