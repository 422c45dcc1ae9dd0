"""JSON messages between two ranks. A message is its size, and then its bytes."""

import json
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .world import reaching

# For a rank that waits for input. Only a heartbeat (heartbeat.py) then notices a silent peer.
FOREVER = timedelta(days=3650)


class Link(NamedTuple):
    peer: int  # its rank in the world
    patience: timedelta
    group: Any = None  # a gloo process group; None is the default one
    tag: int = 0  # keeps one thread's messages from another's

    def send(self, message: Any) -> None:
        data = torch.frombuffer(bytearray(json.dumps(message).encode()), dtype=torch.uint8)
        self._move(dist.isend, torch.tensor([len(data)], device="cpu"))
        self._move(dist.isend, data)

    def receive(self) -> Any:
        self._move(dist.irecv, size := torch.tensor([0], device="cpu"))
        self._move(dist.irecv, data := size.new_empty(int(size), dtype=torch.uint8))
        return json.loads(data.numpy().tobytes())

    def _move(self, start: Callable[..., Any], tensor: Tensor) -> None:
        with reaching(f"rank {self.peer}"):
            start(tensor, self.peer, self.group, self.tag).wait(self.patience)
