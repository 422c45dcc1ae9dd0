from typing import Any

def project(
    x: Any,
    segments: list[tuple[Any, ...]],
    cos: Any,
    sin: Any,
    interleaved: bool,
    isa: str,
    threads: int,
    winograd: bool,
    /,
) -> None: ...
def dequantize(weight: tuple[Any, ...], out: Any, isa: str, threads: int, /) -> None: ...
def attend(*arguments: Any) -> None: ...
def instruction_sets() -> list[str]: ...
def has_spare_adders() -> bool: ...
