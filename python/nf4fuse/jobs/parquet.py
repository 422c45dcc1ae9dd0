"""The records of a Parquet file, read a few rows at a time, with values that JSON can hold."""

import base64
import json
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

from ..checks import require_extra
from .fields import Record, prompt_key

MAGIC = b"PAR1"
_BATCH_BYTES = 2**22
_BATCH_ROWS = 64
_READ_BYTES = 2**20  # at a time, or a whole row group would be


def read_parquet(
    path: str, fields: Collection[str], on_share: Callable[[float], None]
) -> Iterator[Record]:
    require_extra("hf", "pyarrow")
    import pyarrow as pa
    from pyarrow.parquet import ParquetFile

    if path == "-" or path.lower().endswith(".gz") or Path(path).is_fifo():
        raise ValueError(f"Parquet needs a plain file, as it is read from its end; got {path}")
    number = 0
    with open(path, "rb") as stream:
        try:
            file = ParquetFile(stream, buffer_size=_READ_BYTES, pre_buffer=False)
            names = file.schema_arrow.names
            if len(set(names)) < len(names):
                raise ValueError(f"{path} has a column's name twice: {names}")
            key = prompt_key(path, names, fields)
            for batch in _batches(file):
                prompts = batch.column(key).to_pylist()
                others = {name: _plain(batch.column(name)) for name in names if name != key}
                for place, prompt in enumerate(prompts):
                    number += 1
                    on_share(number / file.metadata.num_rows)
                    name = f"row {number} of {path}"
                    own = {column: values[place] for column, values in others.items()}
                    yield Record(name, _prompt(name, prompt), own)
        except (pa.ArrowException, OSError, OverflowError, UnicodeError) as error:
            where = f" after row {number}" if number else ""
            cause = str(error).partition("\n")[0]
            raise ValueError(f"{path} cannot be read as Parquet{where}: {cause}") from None


def _batches(file: Any) -> Iterator[Any]:
    for number in range(file.num_row_groups):
        group = file.metadata.row_group(number)
        # A dictionary makes repeated values small in the file, and not in memory.
        first = next(file.iter_batches(1, [number], use_threads=False), None)
        if first is None:
            continue
        row_bytes = max(group.total_byte_size // group.num_rows, first.nbytes, 1)
        rows = min(max(_BATCH_BYTES // row_bytes, 1), _BATCH_ROWS)
        yield from file.iter_batches(rows, [number], use_threads=False)


def _plain(column: Any) -> list[Any]:
    """A column's values as JSON holds them. Arrow spells times and decimals, with every digit."""
    values = column.cast(_with_times_as_text(column.type)).to_pylist()
    return list(json.loads(json.dumps(values, default=_as_text)))


def _with_times_as_text(kind: Any) -> Any:
    import pyarrow as pa

    def converted(field: Any) -> Any:
        return field.with_type(_with_times_as_text(field.type))

    if pa.types.is_temporal(kind) or pa.types.is_decimal(kind):
        return pa.string()
    if pa.types.is_struct(kind):
        return pa.struct(map(converted, kind))
    if pa.types.is_map(kind):
        return pa.map_(converted(kind.key_field), converted(kind.item_field))
    if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        return pa.large_list(converted(kind.value_field))
    return kind


def _as_text(value: Any) -> str:
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)


def _prompt(name: str, value: Any) -> Any:
    if isinstance(value, bytes):  # some writers do not mark a column as text
        try:
            return value.decode()
        except UnicodeError:
            raise ValueError(f"the prompt in {name} is bytes that are no UTF-8 text") from None
    if not isinstance(value, (str, list)):
        raise ValueError(f"the prompt in {name} must be a string or a list, got {value!r:.60}")
    # In a list of messages, each has null for the fields that only others use.
    return json.loads(json.dumps(value, default=_as_text), object_hook=_without_nulls)


def _without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None}
