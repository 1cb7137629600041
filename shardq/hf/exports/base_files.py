"""An export's config and tokenizer files: the base's own, except in what has changed.

Older releases of transformers, which servers and converters pin, misread what newer ones write.
"""

from __future__ import annotations

import copy
import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, PreTrainedModel

from shardq.hf import tree
from shardq.hf.exports.original import folder_of, origin
from shardq.hf.exports.writer import Writer
from shardq.hf.formats import files
from shardq.hf.load import classes

TOKENIZER_CONFIG = "tokenizer_config.json"
_VOCABULARY = ("tokenizer.json", "tokenizer.model", "vocab.json", "merges.txt", "added_tokens.json")
_TEMPLATE, _SPECIAL_TOKENS = "chat_template.jinja", "special_tokens_map.json"
_TOKENIZER_FILES = (TOKENIZER_CONFIG, _SPECIAL_TOKENS, _TEMPLATE, *_VOCABULARY)
# What says how a config was loaded or saved, and not what the model is.
_INCIDENTAL = ("_name_or_path", "transformers_version", "auto_map", "quantization_config", "dtype")


def was_resized(base: Any) -> bool:
    """Whether the vocabulary differs from that of the model that was loaded."""
    if not isinstance(base, PreTrainedModel) or not base.name_or_path:
        return False
    try:
        original = classes.read_config(origin(base), local_files_only=True)
    except (OSError, ValueError):
        return False
    sizes = {getattr(c.get_text_config(), "vocab_size", None) for c in (original, base.config)}
    return len(sizes) > 1


def config_of(model: Any, untie: bool) -> Any:
    config = copy.deepcopy(model.config)
    for part in (config, config.get_text_config()):
        vars(part).pop("quantization_config", None)
        vars(part).pop("auto_map", None)  # The code that it names is not exported.
        if untie:
            part.tie_word_embeddings = False
    config.architectures = [tree.plain_class(model).__name__]
    config.dtype = next(t.dtype for t in tree.base_state(model).values() if t.is_floating_point())
    return config


def write_configs(config: Any, model: Any, writer: Writer) -> None:
    config.save_pretrained(writer.staging)
    if model.can_generate():
        # save_pretrained would refuse the inconsistent settings that many models ship with.
        model.generation_config.to_json_file(writer.staging / "generation_config.json")
    if folder := folder_of(model):
        _restore_config(Path(folder), writer.staging)
        _copy(Path(folder), writer.staging, files.PROCESSOR_CONFIGS)


def _restore_config(source: Path, staging: Path) -> None:
    """Replace the saved config with the base's, amended, if that reads back the same."""
    file = staging / "config.json"
    if not (source / file.name).is_file():
        return
    fields, saved = _read(source / file.name), _read(file)
    if fields.get("model_type") != saved.get("model_type") or "model_type" not in fields:
        return
    before, after = _config_fields(source), _config_fields(staging)
    _amend_(fields, before, after)
    for key in [key for key in ("torch_dtype", "dtype") if key in fields] or ["torch_dtype"]:
        fields[key] = saved["dtype"]
    for part in (fields, fields.get("text_config") or {}):
        part.pop("auto_map", None)
        part.pop("quantization_config", None)
    if "quantization_config" in saved:
        fields["quantization_config"] = saved["quantization_config"]
    _write(file, fields, source / file.name)
    if _config_fields(staging) != after:
        _write(file, saved)


def _config_fields(folder: Path) -> dict[str, Any]:
    def essential(fields: dict[str, Any]) -> dict[str, Any]:
        kept = {key: value for key, value in fields.items() if key not in _INCIDENTAL}
        return {key: essential(v) if isinstance(v, dict) else v for key, v in kept.items()}

    return essential(json.loads(classes.read_config(str(folder)).to_json_string(use_diff=False)))


def _amend_(fields: dict[str, Any], before: dict[str, Any], after: dict[str, Any]) -> None:
    for key, value in after.items():
        if key.endswith("_config") and all(
            type(d.get(key)) is dict for d in (fields, before, after)
        ):
            _amend_(fields[key], before[key], value)
        elif value == before.get(key):
            continue
        elif key == "rope_parameters" and "rope_theta" in fields.keys() & value.keys():
            scaling = dict(value)  # In the file's own, older keys.
            fields["rope_theta"], fields["rope_scaling"] = scaling.pop("rope_theta"), scaling
        else:
            fields[key] = value


def copy_tokenizer(base: Any, writer: Writer) -> None:
    """Put the base's tokenizer files in place of those in `staging`, as far as they mean the same.

    If there are none there or in the export's folder, the base's are copied.
    """
    folder = folder_of(base) if isinstance(base, PreTrainedModel) else None
    if folder is None or not has_tokenizer(folder):
        return
    source, staging = Path(folder), writer.staging
    if not (staging / TOKENIZER_CONFIG).is_file():
        if not (writer.path / TOKENIZER_CONFIG).exists() and not was_resized(base):
            _copy(source, staging, _TOKENIZER_FILES)
        return
    writer.stale += _TOKENIZER_FILES
    _drop_auto_map(staging / TOKENIZER_CONFIG)
    with tempfile.TemporaryDirectory(dir=staging) as name:
        trial, config = Path(name), base.config
        try:
            wanted = _meaning(staging, config)
            _copy(source, trial, _TOKENIZER_FILES)
            _amend_tokenizer(trial, staging, _meaning(trial, config), wanted)
            is_same = _meaning(trial, config) == wanted
        except (ValueError, ImportError, AttributeError):  # Not one of the tokenizers library.
            return
        if is_same:
            _copy(trial, staging, _TOKENIZER_FILES)


def has_tokenizer(folder: str | Path) -> bool:
    """The hub's cache may hold only some of a tokenizer's files."""
    has_words = any(Path(folder, name).is_file() for name in _VOCABULARY)
    return has_words and Path(folder, TOKENIZER_CONFIG).is_file()


def read_tokenizer(folder: str | Path, config: Any) -> Any:
    options = {"mistral_format": False, "trust_remote_code": False}
    return AutoTokenizer.from_pretrained(folder, config=config, **options)


def _meaning(folder: Path, config: Any) -> dict[str, Any]:
    tokenizer = read_tokenizer(folder, config)
    backend = json.loads(tokenizer.backend_tokenizer.to_str())
    settings = ("chat_template", "padding_side", "model_max_length")
    return {
        "backend": {k: v for k, v in backend.items() if k not in ("padding", "truncation")},
        **tokenizer.special_tokens_map,
        **{name: getattr(tokenizer, name) for name in settings},
    }


def _amend_tokenizer(trial: Path, saved: Path, has: dict[str, Any], wanted: dict[str, Any]) -> None:
    if has == wanted:
        return
    fields = _read(trial / TOKENIZER_CONFIG)
    changed = {key: value for key, value in wanted.items() if value != has.get(key)}
    if changed.pop("backend", None):  # Tokens were added.
        for name in _VOCABULARY:
            (trial / name).unlink(missing_ok=True)
        _copy(saved, trial, _VOCABULARY)
        fields.pop("added_tokens_decoder", None)
    if "chat_template" in changed:
        del changed["chat_template"]
        fields.pop("chat_template", None)
        _copy(saved, trial, (_TEMPLATE,))
    (trial / _SPECIAL_TOKENS).unlink(missing_ok=True)  # It would override the config.
    tokens = {key: value for key, value in wanted.items() if key.endswith("_token")}
    _write(trial / TOKENIZER_CONFIG, fields | tokens | changed)


def _copy(source: Path, target: Path, names: tuple[str, ...]) -> None:
    for name in names:
        if (source / name).is_file():
            shutil.copyfile(source / name, target / name)
            if name.endswith("_config.json"):
                _drop_auto_map(target / name)


def _drop_auto_map(file: Path) -> None:
    """Unless the code that it names is beside it."""
    fields = _read(file)
    if fields.pop("auto_map", None) and not any(file.parent.glob("*.py")):
        _write(file, fields)


def _read(file: Path) -> dict[str, Any]:
    return json.loads(file.read_bytes())


def _write(file: Path, fields: dict[str, Any], like: Path | None = None) -> None:
    """If the file `like` says the same, its very bytes."""
    if like and _read(like) == fields:
        shutil.copyfile(like, file)
    else:
        file.write_text(json.dumps(fields, indent=2) + "\n", encoding="utf-8")
