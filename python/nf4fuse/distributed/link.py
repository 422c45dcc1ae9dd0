"""JSON messages between two ranks.

A message is its size and then its bytes, padded to a frame. Only a longer one takes a second
transfer, so that announcing a decode step takes one.
"""

import json
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from .world import reaching

# For a rank that waits for input. Only a heartbeat (heartbeat.py) then notices a silent peer.
FOREVER = timedelta(days=3650)
_SIZE_BYTES = 8
_FRAME_BYTES = 4096


class Link(NamedTuple):
    peer: int  # its rank in the world
    patience: timedelta
    group: Any = None  # a gloo process group; None is the default one
    tag: int = 0  # keeps one thread's messages from another's

    def send(self, message: Any) -> None:
        text = json.dumps(message).encode()
        data = bytearray(len(text).to_bytes(_SIZE_BYTES) + text).ljust(_FRAME_BYTES)
        self._move(dist.isend, data[:_FRAME_BYTES])
        self._move(dist.isend, data[_FRAME_BYTES:])

    def receive(self) -> Any:
        self._move(dist.irecv, frame := bytearray(_FRAME_BYTES))
        end = _SIZE_BYTES + int.from_bytes(frame[:_SIZE_BYTES])
        self._move(dist.irecv, rest := bytearray(max(end - _FRAME_BYTES, 0)))
        return json.loads(frame[_SIZE_BYTES:] + rest)

    def _move(self, start: Callable[..., Any], data: bytearray) -> None:
        if data:
            tensor = torch.frombuffer(data, dtype=torch.uint8)
            with reaching(f"rank {self.peer}"):
                start(tensor, self.peer, self.group, self.tag).wait(self.patience)
