"""Identifies files by their contents."""

import hashlib
import re
from collections.abc import Iterable
from pathlib import Path


def digest(paths: Iterable[Path]) -> str:
    return hashlib.sha256("".join(map(_digest, paths)).encode()).hexdigest()[:16]


def _digest(path: Path) -> str:
    stored = path.resolve()
    if stored.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", stored.name):
        return stored.name  # the hub's cache names large files by this very hash
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
