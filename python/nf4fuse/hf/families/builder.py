"""The steps that a family's functions are written in."""

from typing import Any, Protocol

from torch import nn

Value = Any  # [batch, tokens, width]. Only the builder that made one can look into it.


class Builder(Protocol):
    """Follows a family's function, which computes nothing itself.

    hf/description/ops.py turns the steps into ops, and hf/splitting/cuts.py finds where tensor
    parallelism cuts them.
    """

    def norm(self, module: nn.Module, x: Value) -> Value: ...

    def attend(self, module: nn.Module, x: Value) -> Value:
        """The family's attention module: Q, K and V, attention, and the output projection."""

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

    def experts(self, module: nn.Module, x: Value, *, renormalizes: bool) -> Value:
        """A mixture of experts. If it renormalizes, the weights of a token's experts add to 1."""

    def scale(self, x: Value, factor: float) -> Value: ...

    def add(self, residual: Value, branch: Value) -> Value: ...


class ModelBuilder(Builder, Protocol):
    def embed(self, module: nn.Module, scale: float = 1.0) -> Value:
        """The embeddings of the step's tokens, times the scale."""
