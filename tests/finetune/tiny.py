"""A tiny local model and tokenizer to run the command on with no network, and its results."""

import json
import sys
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from shardq.finetune.settings.options import SAMPLE

ROOT = Path(__file__).parents[2]
CHATML = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
SIZES = {
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 256,
    "initializer_range": 0.1,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": None,
}


def make_tokenizer(template=CHATML):
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=500,
        special_tokens=["<s>", "</s>", "<|start|>", "<|end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    core.train_from_iterator(SAMPLE.read_text().splitlines(), trainer)
    core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=template
    )


def make_model(folder, kind="llama", end_tokens=(1, 3), **changes):
    """Like an instruct model, it stops at the end of a turn. A base model has `end_tokens=[1]`."""
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **{**SIZES, **changes})
    model = AutoModelForCausalLM.from_config(config)
    model.generation_config.eos_token_id = list(end_tokens)
    model.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder


def metrics(out, name="loss"):
    """`{step: value}`, after checking that no step was logged twice."""
    path = Path(out) / "metrics.jsonl"
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    pairs = [(entry["step"], entry[name]) for entry in map(json.loads, lines) if name in entry]
    assert len(dict(pairs)) == len(pairs)
    return dict(pairs)


def losses(output):
    """What `shardq eval` printed, as `{name: (with the adapter, without)}`."""
    rows = map(str.split, output.partition("with adapter  without\n")[2].splitlines())
    return {name: (float(tuned), float(plain)) for name, tuned, plain in rows}


if __name__ == "__main__":
    make_model(sys.argv[1])
