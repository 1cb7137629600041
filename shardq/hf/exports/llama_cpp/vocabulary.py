"""A tokenizer, its chat template and its stop tokens, as llama.cpp reads them."""

from __future__ import annotations

import json
import re
import warnings
from typing import Any

from gguf import GGUFWriter, TokenType
from tokenizers import Regex, pre_tokenizers

from shardq.hf.exports.llama_cpp.architectures import refusal

_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # SentencePiece's.
_SHORT = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _BLANKS = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _by_words(digits: str, letters: str = r"\p{L}") -> str:
    signs = rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return rf"{_SHORT}|{_LEAD}[{letters}]+|\p{{N}}{digits}|{signs}|{_BLANKS}"


def _by_case(digits: str, ending: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_BLANKS}"


# llama.cpp reads no pattern from the file, only the name of one of its own ways to split text.
SPLITS = {
    "gpt-2": [_GPT2],
    "smollm": [r"\p{N}", _GPT2],
    "llama-bpe": [_by_words("{1,3}")],
    "qwen2": [_by_words("")],
    "qwen35": [_by_words("", r"\p{L}\p{M}")],
    "tekken": [_by_case("")],
    "gpt-4o": [_by_case("{1,3}", f"{_SHORT}?")],
    "deepseek-v3": [
        r"\p{N}{1,3}",
        "[\u4e00-\u9fa5\u3040-\u30ff]+",
        r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
        + _BLANKS,
    ],
}
# The ways differ on this, from each other and from those of other tokenizers.
PROBE = (
    "It's DON'T camelCase HTTPServer x1234567 89, 3.14 (a)_b.c $5 +=\n/ path/to...\n\n  two   three"
    "\t\ttabs \r\n\u0939\u093f\u0928\u094d\u0926\u0940 a\u4e2d\u6587\u304b\u306a\u3002\ud55c\uae00 "
    "\u041f\u0440\u0438\u0432\u0435\u0442 caf\u00e9 \U0001f999! \u00bd  "
)
# Special tokens of Gemma 4 that llama.cpp's parser of replies has to see.
_SHOWN = re.compile(
    r'<\|(channel|tool_call|tool_response|"\|)>|<(channel|tool_call|tool_response)\|>'
)


def write(file: GGUFWriter, tokenizer: Any, size: int, stops: list[int]) -> None:
    """`size` is the number of the model's embeddings."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    model = json.loads(backend.to_str())["model"] if backend else {}
    if model.get("type") != "BPE":
        raise refusal(f"the {type(tokenizer).__name__} is not a BPE of the tokenizers library")
    known = {index: token for token, index in tokenizer.get_vocab().items()}
    # Gemma 3's text models have one token more than embeddings, for images.
    if any(index >= size for index in (*model["vocab"].values(), *stops)):
        raise ValueError(
            f"The tokenizer has {len(known)} tokens, and the model only {size} embeddings. Pass "
            "add_files=tokenizer.save_pretrained, with the tokenizer that it was trained with."
        )
    tokens = [known.get(index, f"[PAD{index}]") for index in range(size)]
    merges = [m.split(" ") if isinstance(m, str) else m for m in model["merges"]]
    in_pieces = bool(model.get("byte_fallback")) and _SPACE in model["vocab"]
    added = tokenizer.added_tokens_decoder

    def kind(index: int, token: str) -> TokenType:
        if index not in known:
            return TokenType.UNUSED
        if in_pieces and re.fullmatch("<0x[0-9A-F]{2}>", token):
            return TokenType.BYTE
        if index not in added or (in_pieces and _SPACE in token):
            return TokenType.NORMAL
        is_hidden = (added[index].special or index in stops) and not _SHOWN.fullmatch(token)
        return TokenType.CONTROL if is_hidden else TokenType.USER_DEFINED

    if in_pieces:
        # llama.cpp makes first the piece with the highest score.
        ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
        file.add_tokenizer_model("llama")
        file.add_tokenizer_pre("default")
        file.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
        file.add_add_space_prefix(tokenizer.tokenize("a")[0].startswith(_SPACE))
    else:
        file.add_tokenizer_model("gpt2")
        file.add_tokenizer_pre(_split_name(backend, bool(model.get("ignore_merges"))))
        file.add_token_merges([" ".join(pair) for pair in merges])
    file.add_token_list(tokens)
    file.add_token_types([kind(*each) for each in enumerate(tokens)])
    _write_special_tokens(file, tokenizer, stops)
    if isinstance(template := tokenizer.chat_template, dict):
        file.add_chat_template([{"name": k, "template": v} for k, v in template.items()])
    elif template:
        file.add_chat_template(template)


def splitter(name: str) -> Any:
    """The pre-tokenizer that llama.cpp knows by this name."""
    steps = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in SPLITS[name]]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre_tokenizers.Sequence([*steps, to_bytes])


def _split_name(backend: Any, takes_whole_words: bool) -> str:
    is_kept = not backend.normalizer or backend.normalizer.normalize_str(PROBE) == PROBE
    words = is_kept and backend.pre_tokenizer and backend.pre_tokenizer.pre_tokenize_str(PROBE)
    for name in SPLITS:
        if splitter(name).pre_tokenize_str(PROBE) == words:
            # Under "llama-bpe", a word that is in the vocabulary skips the merges.
            return "dbrx" if name == "llama-bpe" and not takes_whole_words else name
    raise refusal(f"the tokenizer splits text in none of the ways {', '.join(SPLITS)}")


def _write_special_tokens(file: GGUFWriter, tokenizer: Any, stops: list[int]) -> None:
    plain, marked = (tokenizer.encode("a", add_special_tokens=add) for add in (False, True))
    starts, ends = marked[0] != plain[0], marked[-1] != plain[-1]
    file.add_add_bos_token(starts)
    file.add_add_eos_token(ends)
    # Templates write the tokenizer's own end token. Training puts its stop tokens last.
    first = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    stops = list(dict.fromkeys([*first, *reversed(stops)]))
    slots = (file.add_eos_token_id, file.add_eot_token_id, file.add_eom_token_id)
    for add, token in (
        (file.add_bos_token_id, marked[0] if starts else tokenizer.bos_token_id),
        (file.add_unk_token_id, tokenizer.unk_token_id),
        (file.add_pad_token_id, tokenizer.pad_token_id),
        *zip(slots, stops, strict=False),
    ):
        if token is not None:
            add(token)
    if left := tokenizer.convert_ids_to_tokens(stops[len(slots) :]):
        warnings.warn(
            f"A GGUF file names {len(slots)} stop tokens. llama.cpp stops at {', '.join(left)} "
            "only if it knows them by their text; otherwise pass them with each request.",
            stacklevel=2,
        )
