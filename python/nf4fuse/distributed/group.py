"""Ranks that make the same calls in the same order, such as those that hold one model."""

import contextlib
import threading
from collections.abc import Iterator
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from . import world
from .link import Link

PATIENCE = timedelta(minutes=30)  # for a rank that is still loading, or busy with other work
_REFUSAL = "refusal"  # the key of one, in place of a rank's settings
_TERM_TAG = 1  # keeps the terms of a sum apart from messages


class Group:
    """`size` consecutive ranks, of which the first leads. Every rank of the world must make one."""

    def __init__(self, size: int) -> None:
        world.connect()
        rank, count = world.rank_and_count()
        self._parts = [range(first, first + size) for first in range(0, count, size)]
        self.members = self._parts[rank // size]
        self.rank = rank % size
        self.size = size
        self._others = "rank " + " or ".join(str(peer) for peer in self.members if peer != rank)
        self.lock = threading.RLock()  # for a caller whose calls must not mix with another's
        self._gloo = world.new_group(self._parts)
        self._nccl = None

    def use_nccl(self) -> None:
        """Sends sums on GPUs through NCCL. Every rank of the world must call it."""
        self._nccl = world.new_group(self._parts, "nccl")

    def broadcast(self, message: Any) -> None:
        """Sends a message from the leader to the others."""
        for peer in self.members[1:]:
            Link(peer, PATIENCE, self._open()).send(message)

    def receive(self, patience: timedelta = PATIENCE) -> Any:
        return Link(self.members[0], patience, self._open()).receive()

    def gather(self, message: Any) -> list[Any]:
        """Every rank gets the messages of all, as JSON holds them."""
        if self.rank:
            Link(self.members[0], PATIENCE, self._open()).send(message)
            return list(self.receive())
        others = [Link(peer, PATIENCE, self._open()).receive() for peer in self.members[1:]]
        self.broadcast([message, *others])
        return [message, *others]

    def agree(self, settings: dict[str, Any]) -> None:
        """Raises the same ValueError on every rank, unless all have those settings."""
        gathered = self.gather(settings)
        for peer, own in zip(self.members, gathered, strict=True):
            if _REFUSAL in own:
                raise ValueError(f"on rank {peer}, {own[_REFUSAL]}")
        first, *others = gathered
        for peer, own in zip(self.members[1:], others, strict=True):
            world.check_alike(self.members[0], first, peer, own)

    def refuse(self, error: BaseException) -> None:
        """Takes the place of `agree` on a rank that has failed. The others raise its message."""
        self.gather({_REFUSAL: str(error) or repr(error)})

    def all_reduce(self, x: Tensor) -> None:
        """The all-reduce: x becomes its sum over the ranks.

        gloo's own adds in an order that depends on a value's place, so that a row's bits would
        depend on its batch. On a CPU the ranks therefore swap their terms, and add them in the
        order of the ranks. That is also quicker, since a collective first wakes a worker thread.
        """
        with world.reaching(self._others):
            if not x.is_cpu:
                dist.all_reduce(x, group=self._nccl or self._open())
                return
            terms = self._swap(x)
        torch.add(*terms[:2], out=x)
        for term in terms[2:]:
            x += term

    @contextlib.contextmanager
    def in_step(self) -> Iterator[None]:
        """Guards work that all ranks do at once: if this one fails, the others must not wait."""
        try:
            yield
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Closes the sockets, so that the other ranks get an error."""
        group = self._gloo
        self._gloo = None
        if group is not None and dist.is_initialized():
            dist.destroy_process_group(group)

    def _swap(self, x: Tensor) -> list[Tensor]:
        """Every rank's x, by rank. This one's is a copy."""
        gloo = self._open()
        terms = [torch.empty_like(x) for _ in self.members]
        peers = [peer for peer in range(self.size) if peer != self.rank]
        transfers = [gloo.recv([terms[peer]], peer, _TERM_TAG) for peer in peers]
        transfers += [gloo.send([x], peer, _TERM_TAG) for peer in peers]
        terms[self.rank].copy_(x)
        for transfer in transfers:
            transfer.wait(world.SILENCE)
        return terms

    def _open(self) -> Any:
        if self._gloo is None:
            raise ConnectionError("the ranks have parted after an error; load the model again")
        return self._gloo

    def __reduce__(self) -> NoReturn:
        raise TypeError("a model that tensor_parallel has split cannot be copied or pickled")
