"""A job's progress bar, and its closing line."""

import contextlib
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any

from ..jobs.outputs import Row


class Progress:
    def __init__(self, generates: bool, size: int | None) -> None:
        self._kind = "new tokens" if generates else "tokens"
        self._size = size
        self.rows_read = self._rows_resumed = self._rows_run = 0
        self._tokens = self._real_places = self._all_places = 0
        self._share_read = 0.0  # of the file's bytes, or 0 for a stream
        self._seconds = 0.0
        self._bar: Any = None

    @contextlib.contextmanager
    def shown(self, bar: bool) -> Iterator[None]:
        from tqdm import tqdm

        start = time.perf_counter()
        interval = 0.2 if sys.stderr.isatty() else 30  # spares a log
        options = {"mininterval": interval, "maxinterval": 60, "miniters": 0, "smoothing": 0}
        with tqdm(unit=" prompts", disable=not bar, delay=1e-9, **options) as self._bar:
            yield
        self._seconds = time.perf_counter() - start

    def note_share_read(self, share: float) -> None:
        self._share_read = share

    def note_window(self, rows: int, resumed: int) -> None:
        self.rows_read += rows
        self._rows_resumed += resumed
        # The bar counts this run's rows, so that its rate and its forecast hold.
        if self._share_read:
            self._bar.total = round(self.rows_read / self._share_read) - self._rows_resumed

    def note_batch(self, prompts: Sequence[Sequence[int]], rows: Sequence[Row]) -> None:
        """Counts a finished batch.

        `prompts` are those of a padded batch, and none if it had no padding.
        """
        self._rows_run += len(rows)
        self._tokens += sum(len(row["tokens"]) for row in rows)
        self._real_places += sum(map(len, prompts))
        self._all_places += (self._size or len(prompts)) * max(map(len, prompts), default=0)
        self._bar.set_postfix_str(f"{self._tokens:,} {self._kind}", refresh=False)
        self._bar.update(len(rows))

    def __str__(self) -> str:
        padding = 1 - self._real_places / self._all_places if self._all_places else 0
        resumed = f" and {self._rows_resumed} resumed" if self._rows_resumed else ""
        return (
            f"{self._rows_run} prompt{'s' * (self._rows_run != 1)}{resumed} in "
            f"{self._seconds:.1f} s: {self._tokens} tokens, "
            f"{self._tokens / self._seconds:.1f} tokens/s, {padding:.1%} padding"
        )
