"""Which transformers class a checkpoint is built as, and with which config."""

from __future__ import annotations

import copy
from difflib import get_close_matches
from typing import Any

import torch
import transformers
from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig, PreTrainedModel

from shardq._compat import transformers_internals

# PEFT's task types that call for a head of their own.
_HEADS = {
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
}
# Model types that ship as remote code, with the type in transformers that has their architecture.
_SAME_ARCHITECTURE = {"kimi_k2": "deepseek_v3"}


def read_config(source: str, **hub_options: Any) -> Any:
    """`AutoConfig.from_pretrained`, which never runs a repository's code, nor asks to."""
    fields, _ = PreTrainedConfig.get_config_dict(source, **hub_options)
    kind = fields.get("model_type")
    if kind not in CONFIG_MAPPING and (same := _SAME_ARCHITECTURE.get(kind)):
        return CONFIG_MAPPING[same].from_dict({**fields, "model_type": same}, name_or_path=source)
    if kind not in CONFIG_MAPPING and "auto_map" in fields:
        raise ValueError(
            f"{source} is a {kind!r} model, which transformers {transformers.__version__} lacks, "
            "and shardq does not run code from a model's repository. Upgrade transformers, or "
            "use a checkpoint that was converted for it."
        )
    return AutoConfig.from_pretrained(source, trust_remote_code=False, **hub_options)


def named_class(config: Any) -> Any:
    """The class that the checkpoint says it was saved from, if transformers has it."""
    for name in getattr(config, "architectures", None) or ():
        kind = getattr(transformers, name, None)
        is_model = isinstance(kind, type) and issubclass(kind, PreTrainedModel)
        if is_model and kind.config_class is type(config):  # type: ignore[union-attr]
            return kind
    return None


def default_class(config: Any, peft_config: Any = None) -> Any:
    """The checkpoint's own class, unless the adapter's task needs another head."""
    task_type = getattr(peft_config, "task_type", None)
    if task_type in _HEADS:
        return getattr(transformers, _HEADS[task_type])
    named = named_class(config)
    must_generate = task_type in ("CAUSAL_LM", "SEQ_2_SEQ_LM") or _is_headless_lm(config, named)
    if named and (named.can_generate() or not must_generate):
        return named
    kind = type(config)
    if kind in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    if kind in transformers.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING:
        return transformers.AutoModelForSpeechSeq2Seq
    if kind in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForSeq2SeqLM
    if must_generate or kind in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForCausalLM
    return transformers.AutoModel


def _is_headless_lm(config: Any, named: Any) -> bool:
    """Whether a language model was saved without its head, which is its embeddings anyway."""
    kind = type(config)
    return (
        getattr(config, "tie_word_embeddings", False)
        and not config.is_encoder_decoder
        and kind in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        and kind not in transformers.MODEL_FOR_MASKED_LM_MAPPING
        and kind in transformers.MODEL_MAPPING
        and named is transformers.MODEL_MAPPING[kind]
    )


def instantiate(kind: Any, config: Any, **options: Any) -> Any:
    """A model of an auto class or a model class, on the meta device."""
    with torch.device("meta"):
        if not (isinstance(kind, type) and issubclass(kind, PreTrainedModel)):
            if not isinstance(kind, type) or not hasattr(kind, "from_config"):
                raise TypeError(
                    f"auto_class is {kind!r}. Pass a class of transformers, such as "
                    "AutoModelForSequenceClassification."
                )
            return kind.from_config(config, **options)
        for part in (config, config.get_text_config()):
            if isinstance(part, getattr(kind, "config_class", None) or PreTrainedConfig):
                return transformers_internals.from_config(kind, part, **options)
    raise ValueError(
        f"{kind.__name__} cannot be built from a {config.model_type} checkpoint. "
        "Pass another auto_class, or none."
    )


def overridden(config: Any, overrides: dict[str, Any]) -> Any:
    """A copy of `config` with these fields. Those of its text model need no prefix."""
    config = copy.deepcopy(config)
    parts = {id(part): part for part in (config, config.get_text_config())}.values()
    labels = overrides.get("id2label")
    if labels and len(labels) != overrides.get("num_labels", len(labels)):
        raise ValueError(
            f"num_labels is {overrides['num_labels']}, but id2label has {len(labels)} labels."
        )
    for name, value in overrides.items():
        owners = [part for part in parts if hasattr(part, name)]
        if not owners:
            near = get_close_matches(name, [key for part in parts for key in vars(part)], 1)
            raise TypeError(
                f"{name} is neither a keyword of from_pretrained nor a field of "
                f"{type(config).__name__}." + (f" Did you mean {near[0]}?" if near else "")
            )
        for part in owners:
            old = getattr(part, name)
            nested = isinstance(old, PreTrainedConfig) and isinstance(value, dict)
            setattr(part, name, overridden(old, value) if nested else value)
    return config
