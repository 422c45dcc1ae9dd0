"""The steps that a family's functions are written in."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from torch import Tensor, nn

Value = Any  # [batch, tokens, width]. Only the builder that made one can look into it.


class Routing(NamedTuple):
    """Which experts a token goes to: those of its largest logits, weighed by their softmax."""

    logits: Value
    top_k: int
    renormalizes: bool = True  # the weights of a token's experts add up to 1
    scales: Tensor | None = None  # [experts]: what each one's weight is then multiplied by


class Builder(Protocol):
    """Follows a family's function, which computes nothing itself.

    hf/description/ops.py turns the steps into ops, and hf/splitting/cuts.py finds where tensor
    parallelism cuts them.
    """

    def expect(self, module: nn.Module, suffix: str) -> Any:
        """Gives the module back, if it has the family's class of that name."""

    def norm(self, module: nn.Module, x: Value, weight: Tensor | None = None) -> Value:
        """A norm with no weight of its own may get one. One that is shorter than x is by heads."""

    def linear(
        self, module: nn.Module, x: Value, gate: Value = None, activation: nn.Module | None = None
    ) -> Value:
        """module(x), or with a gate module(x * activation(gate))."""

    def attend(self, module: nn.Module, x: Value) -> Value:
        """The family's attention module: Q, K and V, attention, and the output projection."""

    def delta_net(self, module: nn.Module, x: Value, inputs: Sequence[nn.Module]) -> Value:
        """The family's Gated DeltaNet, with all its projections.

        `inputs` are its layers for [q | k | v], z, b and a. Or else they are two, which have
        [q | k | v | z] and [b | a] for each key head in turn.
        """

    def mlp(
        self,
        module: nn.Module,
        x: Value,
        *,
        up: nn.Module,
        activation: nn.Module,
        down: nn.Module,
        gate: nn.Module | None = None,
    ) -> Value:
        """down(activation(up(x))), or with a gate down(activation(gate(x)) * up(x)).

        If the gate is `up` itself, it is the first half of that layer's outputs.
        """

    def route(self, router: nn.Module, x: Value) -> Routing:
        """The family's TopKRouter."""

    def experts(self, module: nn.Module, x: Value, routing: Routing) -> Value: ...

    def scale(self, x: Value, factor: float | Tensor) -> Value:
        """A tensor has one value, which is read where it lies."""

    def gate(self, x: Value, logit: Value) -> Value:
        """x * sigmoid(logit), with one logit a token."""

    def add(self, residual: Value, branch: Value) -> Value: ...

    def layer_input(self) -> Value:
        """The block's second input."""


class ModelBuilder(Builder, Protocol):
    def embed(self, module: nn.Module, scale: float = 1.0) -> Value:
        """The embeddings of the step's tokens, times the scale."""
