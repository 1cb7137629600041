"""Turning a folder or a hub id into one local folder, which holds one commit."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

from huggingface_hub import try_to_load_from_cache
from transformers.utils import (
    ADAPTER_CONFIG_NAME,
    ADAPTER_SAFE_WEIGHTS_NAME,
    CONFIG_NAME,
    GENERATION_CONFIG_NAME,
    SAFE_WEIGHTS_INDEX_NAME,
    SAFE_WEIGHTS_NAME,
    cached_file,
    extract_commit_hash,
)

from shardq import _world
from shardq.hf.formats import files


@dataclass(frozen=True)
class HubOptions:
    """These mean what they do in transformers."""

    revision: str | None = None
    token: str | bool | None = None
    cache_dir: Any = None
    subfolder: str = ""
    local_files_only: bool = False


def fetch(source: str | os.PathLike[str], options: HubOptions, collective: bool) -> str:
    """The folder of `source`'s config and weights, downloaded if need be.

    If `collective`, every rank calls this and gets the commit that rank 0 found.
    """
    # One node may have to download for longer than a collective waits.
    run: Callable[..., Any] = _world.together_without_timeout if collective else lambda job: job()
    commit = run(partial(_resolve, source, options))
    first = _world.gather(commit)[0] if collective else None
    return run(partial(_folder, source, options, commit and (first or commit)))


def fetch_adapter(source: str | os.PathLike[str], options: HubOptions, collective: bool) -> str:
    """Like `fetch`, for a PEFT adapter. The base's revision and subfolder are not the adapter's."""
    options = replace(options, revision=None, subfolder="")
    run: Callable[..., Any] = _world.together_without_timeout if collective else lambda job: job()

    def resolve() -> str | None:
        if os.path.isdir(name := model_name(source)):
            return None
        path = cached_file(name, ADAPTER_CONFIG_NAME, **asdict(options))
        if path is None:
            raise FileNotFoundError(f"{name} has no {ADAPTER_CONFIG_NAME}, so it is no adapter.")
        return extract_commit_hash(path, None)

    def folder(commit: str | None) -> str:
        if commit is None:
            return model_name(source)
        download = partial(_download, model_name(source), replace(options, revision=commit))
        download(ADAPTER_CONFIG_NAME)
        return os.path.dirname(download(ADAPTER_SAFE_WEIGHTS_NAME))

    commit = run(resolve)
    first = _world.gather(commit)[0] if collective else None
    return run(partial(folder, commit and (first or commit)))


def model_name(source: str | os.PathLike[str]) -> str:
    """`source` as transformers takes it; a mistyped folder is not passed off as a hub id."""
    name = os.path.expanduser(source)
    if os.path.isfile(name):
        raise ValueError(f"{name} is a file. Pass the model's folder, or its hub id.")
    is_path = not isinstance(source, str) or name.startswith((".", os.sep)) or name.count("/") > 1
    if is_path and not os.path.isdir(name):
        raise FileNotFoundError(f"There is no folder {name}. Pass a model's folder, or its hub id.")
    return name


def _resolve(source: str | os.PathLike[str], options: HubOptions) -> str | None:
    """The commit that the revision names now; None for a folder."""
    name = model_name(source)
    if os.path.isdir(name):
        return None
    # transformers gives None for a missing config, which `load_weights_` can do without.
    path = cached_file(name, CONFIG_NAME, **asdict(options))
    if path is None:
        try:
            path = cached_file(name, SAFE_WEIGHTS_INDEX_NAME, **asdict(options))
        except OSError:
            path = cached_file(name, SAFE_WEIGHTS_NAME, **asdict(options))
    return extract_commit_hash(path, None)


def _folder(source: str | os.PathLike[str], options: HubOptions, commit: str | None) -> str:
    name = model_name(source)
    if commit is None:
        return model_name(os.path.join(name, options.subfolder)) if options.subfolder else name
    download = partial(_download, name, replace(options, revision=commit))
    for optional in (CONFIG_NAME, GENERATION_CONFIG_NAME, *files.PROCESSOR_CONFIGS):
        with suppress(OSError):
            download(optional)
    return files.weight_files(name, download)[0]


def _download(name: str, options: HubOptions, file: str) -> str:
    """A commit never changes, so the cache is trusted for it, also about what it lacks."""
    inner = posixpath.join(options.subfolder or "", file)
    path = try_to_load_from_cache(name, inner, options.cache_dir, options.revision)
    path = path or cached_file(name, file, **asdict(options))
    if not isinstance(path, str):
        raise FileNotFoundError(f"{name} has no file {inner}.")
    return path
