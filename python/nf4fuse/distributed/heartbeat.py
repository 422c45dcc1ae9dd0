"""Notices a lost rank whatever the main thread is doing: rank 0 trades beats with each other."""

import contextlib
import threading
from collections.abc import Callable, Iterator

from . import world
from .link import Link

_BEAT_SECONDS = 0.5
_TAG = 1


@contextlib.contextmanager
def beating(on_loss: Callable[[ConnectionError], None]) -> Iterator[None]:
    """Trades heartbeats meanwhile. If a rank is lost, another thread calls `on_loss`.

    A rank that leaves with an error says no goodbye, so its peers lose it when its process ends.
    """
    rank, count = world.rank_and_count()
    is_over = threading.Event()

    def beat(peer: int) -> None:
        goes_on = True
        try:
            while goes_on:
                link = Link(peer, world.SILENCE, tag=_TAG)
                if rank:
                    link.send(not is_over.wait(_BEAT_SECONDS))
                    goes_on = link.receive()
                else:
                    link.send(goes_on := link.receive() and not is_over.is_set())
        except ConnectionError as error:
            if not is_over.is_set():
                on_loss(error)

    peers = [0] if rank else range(1, count)
    threads = [threading.Thread(target=beat, args=[peer], daemon=True) for peer in peers]
    for thread in threads:
        thread.start()
    yield
    is_over.set()
    for thread in threads:
        thread.join()
