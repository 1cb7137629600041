"""The real chat templates that TRL ships, each with a small tokenizer that has its tokens."""

import re
from functools import cache
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from shardq.data.records import shapes
from shardq.data.tokenize.tokens import Encoder

FOLDER = Path(find_spec("trl").origin).with_name("chat_templates")
NAMES = sorted(p.stem for p in FOLDER.glob("*.jinja") if not p.stem.endswith("_training"))
BAR = "\N{FULLWIDTH VERTICAL LINE}"
SPECIAL = re.compile(
    rf"<[|{BAR}][^<>\s'{{}}]+>|<\w+\|>|<(?:start|end)_of_\w+>|</?s>|</assistant>|\[/?[A-Z_]{{4,}}\]"
)
MARKUP = re.compile(r"</?(?:think|tool_call|tool_response)>")


def source(name):
    return (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")


@cache
def tokenizer_for(name):
    """A token for each byte, so that masks can be compared to the character."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({byte: id_ for id_, byte in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    text = source(name)
    core.add_special_tokens(sorted({"<s>", "</s>", *SPECIAL.findall(text)}))
    core.add_tokens(
        [AddedToken(tag, normalized=False) for tag in sorted(set(MARKUP.findall(text)))]
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=text
    )


@cache
def encoder_for(name):
    return Encoder(tokenizer_for(name))


def encode(encoder, record):
    """The ids, the targets and the notes."""
    notes = {}
    record = {"messages": record} if isinstance(record, list) else record
    rendered = encoder.render(shapes.parse(record, {}, notes), notes)
    return *encoder.chat(rendered, 1 << 20), notes


def runs(tokenizer, ids, targets):
    """The text of each stretch of tokens with loss."""
    pairs = groupby(zip(map(int, ids), map(bool, targets), strict=True), key=lambda token: token[1])
    return [tokenizer.decode([id_ for id_, _ in run]) for has_loss, run in pairs if has_loss]


def learned(name, record):
    return runs(tokenizer_for(name), *encode(encoder_for(name), record)[:2])


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def call(content="", arguments=None, **fields):
    function = {"name": "gauge", "arguments": arguments or {"port": "Oslo"}}
    calls = [{"type": "function", "id": "call00001", "function": function}]
    return assistant(content, tool_calls=calls, **fields)


RESULT = {"role": "tool", "content": "GAUGE 2 m", "name": "gauge", "tool_call_id": "call00001"}
PORT = {"port": {"type": "string", "description": "A port"}}
GAUGE = {
    "name": "gauge",
    "description": "Reads a gauge",
    "parameters": {"type": "object", "properties": PORT, "required": ["port"]},
}
TOOLS = [{"type": "function", "function": GAUGE}]
CHATS = {
    "one turn": {"messages": [user("Tide?"), assistant("High.")]},
    "several turns": {
        "messages": [user("Tide?"), assistant("High."), user("Wind?"), assistant("Calm.")]
    },
    "system": {
        "messages": [{"role": "system", "content": "Be brief."}, user("Tide?"), assistant("High.")]
    },
    "reasoning": {"messages": [user("Tide?"), assistant("High.", reasoning_content="Full moon.")]},
    "call": {"messages": [user("Tide?"), call(), RESULT, assistant("High.")], "tools": TOOLS},
    "text beside a call": {
        "messages": [user("Tide?"), call("Looking."), RESULT, assistant("High.")],
        "tools": TOOLS,
    },
}
