"""Where a model's files are, and those of its adapter."""

import contextlib
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "token")
REPOSITORY_OPTIONS = ("revision", "subfolder")
_ADAPTER_CONFIG = "adapter_config.json"


class Source(NamedTuple):
    name: str  # a hub name or a folder
    options: dict[str, Any]  # for the hub

    def file(self, name: str) -> Path | None:
        from transformers.utils.hub import cached_file

        lenient = {
            f"_raise_exceptions_for_{kind}": False
            for kind in ("missing_entries", "connection_errors")
        }
        path = cached_file(self.name, name, **self.options, **lenient)
        return Path(path) if path else None


def locate(
    name: str | os.PathLike[str], adapter: str | os.PathLike[str] | None, **options: Any
) -> tuple[Source, Source | None]:
    """The base model, and any adapter. `name` may be either, and `revision` is that of `name`."""
    hub = {key: options[key] for key in HUB_OPTIONS if key in options}
    named = Source(
        os.fspath(name), hub | {k: options[k] for k in REPOSITORY_OPTIONS if k in options}
    )
    _check_name("a model", named.name)
    is_model = Path(name, options.get("subfolder", ""), "config.json").exists()
    if not is_model and (settings := _adapter_settings(named)) is not None:
        if adapter is not None:
            raise ValueError(f"{name} is an adapter itself, so adapter must be None, got {adapter}")
        base = settings.get("base_model_name_or_path")
        if not isinstance(base, str) or not base:
            raise ValueError(
                f"adapter_config.json names no base model; load that one, with adapter='{name}'"
            )
        _check_name("the adapter's base model", base)
        return Source(base, hub | _revision(settings)), named
    if adapter is None:
        return named, None
    tuned = Source(os.fspath(adapter), hub)
    _check_name("an adapter", tuned.name)
    if (settings := _adapter_settings(tuned)) is None:
        raise FileNotFoundError(f"the adapter {adapter} has no adapter_config.json")
    if settings.get("base_model_name_or_path") == named.name and not options.get("revision"):
        named.options.update(_revision(settings))
    return named, tuned


@contextlib.contextmanager
def without_adapter(source: Source) -> Iterator[str]:
    """A name for the model alone, where its folder also holds an adapter.

    transformers would load both, and report on the adapter only.
    """
    folder = Path(source.name).absolute()
    if not all((folder / name).exists() for name in ("config.json", _ADAPTER_CONFIG)):
        yield source.name
        return
    with tempfile.TemporaryDirectory() as links:
        for path in folder.iterdir():
            if path.name != _ADAPTER_CONFIG:
                Path(links, path.name).symlink_to(path)
        yield links


def _check_name(what: str, name: str) -> None:
    is_local = Path(name).is_absolute() or name.startswith(".") or Path(name).exists()
    if is_local and not Path(name).is_dir():  # transformers would blame a malformed hub name
        raise FileNotFoundError(f"{what} must be a hub name or a folder, got {name!r}")


def _adapter_settings(source: Source) -> dict[str, Any] | None:
    from transformers.utils.peft_utils import find_adapter_config_file

    options = dict(source.options)
    name = source.name
    if Path(name).is_dir():  # there transformers forgets the subfolder
        name = str(Path(name, options.pop("subfolder", "")))
    if (path := find_adapter_config_file(name, **options)) is None:
        return None
    try:
        return dict(json.loads(Path(path).read_text("utf-8")).items())
    except (ValueError, AttributeError) as error:
        raise ValueError(f"{path} is no adapter configuration: {error}") from error


def _revision(settings: dict[str, Any]) -> dict[str, Any]:
    return {"revision": settings["revision"]} if settings.get("revision") else {}
