"""Running the real llama.cpp, and tiny models with a tokenizer to run in it."""

import copy
import shutil
import subprocess

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedTokenizerFast,
)

from tests.hf import families, table

needed = pytest.mark.skipif(
    not shutil.which("llama-results"), reason="needs llama.cpp's programs on the PATH"
)
VOCABULARY = 264
# From 32 tokens on, llama.cpp may leave its 4-bit kernels for BLAS.
TEXT = "Six foxes, 12 dogs and a jay."
SIZES = {
    **{"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0},
    **{"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16},
    # Attention is nearly even under the usual start, which would hide a wrong rotation.
    "initializer_range": 0.15,
}


def _rope(kind, **settings):
    rope = {"rope_type": kind, "rope_theta": 500.0, **settings}
    return {"rope_parameters": rope, "max_position_embeddings": 256}


def _like(name, **changes):
    return {**table.CONFIGS[name], **changes}


_LONG = {"factor": 16.0, "original_max_position_embeddings": 16}
_YARN_OF_SCORES = _rope("yarn", **_LONG, mscale=1.0, mscale_all_dim=1.0)
_GEMMA = {**table.BY_TYPE, "query_pre_attn_scalar": 16}
_GEMMA4 = {"vocab_size_per_layer_input": VOCABULARY, "final_logit_softcapping": 3.0}
_DELTA = {"linear_key_head_dim": 32}
_FACTORS = {"short_factor": [1.0, 1.5, 2, 2, 3, 4], "long_factor": [1.0, 2, 3, 4, 6, 8]}
# What follows a space names a variant.
CONFIGS = {
    "llama": _like("llama", **_rope("llama3", **_LONG, low_freq_factor=1.0, high_freq_factor=4.0)),
    "qwen3_5_moe_text": _like("qwen3_5_moe_text", **_DELTA),
    "gpt_oss": _like("gpt_oss", swiglu_limit=7.0, **_rope("yarn", **_LONG)),
    "gemma4_text": _like("gemma4_text", **_GEMMA4, use_double_wide_mlp=True),
    "gemma4_text mixture": _like("gemma4_text mixture", **_GEMMA4, global_head_dim=32),
    "llama tied": {"tie_word_embeddings": True, **_rope("linear", factor=4.0)},
    "llama4_text": {
        **_like("mixtral", sliding_window=None, num_experts_per_tok=1, num_hidden_layers=4),
        **{"interleave_moe_layer_step": 2, "intermediate_size_mlp": 64},
    },
    "mistral": {"sliding_window": 64},
    "mixtral": _like("mixtral", sliding_window=None),
    "ministral": _like("ministral", sliding_window=64),
    "ministral3": _rope("yarn", **_LONG, mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.5),
    "qwen2": {"tie_word_embeddings": True, **_rope("yarn", **_LONG)},
    "qwen2_moe": {**table.EXPERTS, "shared_expert_intermediate_size": 96},
    "qwen3": {"head_dim": 32},
    "qwen3_moe": {**table.EXPERTS, "norm_topk_prob": True},
    "qwen3_next": _like("qwen3_next", **_DELTA),
    "qwen3_5_text": _like("qwen3_5_text", **_DELTA),
    "gemma": {},
    "gemma2": {**_GEMMA, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3_text": {
        **_GEMMA,
        "rope_parameters": {
            "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e3},
            "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
        },
    },
    "phi3": {
        **_rope("longrope", **_LONG, **_FACTORS, partial_rotary_factor=0.75),
        "original_max_position_embeddings": 16,
    },
    "glm4_moe": _like("glm4_moe", attention_bias=True),
    "deepseek_v3": _like("deepseek_v3", **_YARN_OF_SCORES),
    "deepseek_v3 plain": _like("deepseek_v3 plain"),
    "olmo2": {"tie_word_embeddings": True},
    "olmo3": table.BY_TYPE,
    "granite": _like("granite", embedding_multiplier=2.0),
    "granitemoe": _like("granitemoe"),
    "smollm3": {"num_hidden_layers": 4},
}
# Text models that come only inside a vision model, and a vision model around an ordinary one.
WRAPPED = {
    "qwen2_vl_text": "qwen2_vl",
    "qwen2_5_vl_text": "qwen2_5_vl",
    "qwen3_vl_text": "qwen3_vl",
    "qwen3_vl_moe_text": "qwen3_vl_moe",
    "gemma3_text wrapped": "gemma3",
}


def byte_tokenizer():
    words = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet()), "ox"]
    backend = Tokenizer(models.BPE({word: i for i, word in enumerate(words)}, [("o", "x")]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    return PreTrainedTokenizerFast(tokenizer_object=backend, **special)


def _blank(name, changes):
    if name not in WRAPPED:
        fields = {**SIZES, **CONFIGS[name], **changes}
        return AutoModelForCausalLM.from_config(
            AutoConfig.for_model(name.split()[0], **copy.deepcopy(fields))
        )
    kind = WRAPPED[name]
    fields = copy.deepcopy(families.FAMILIES[kind.replace("qwen2_vl", "qwen2_5_vl")].config)
    fields["text_config"] |= SIZES | (_GEMMA if kind == "gemma3" else {}) | changes
    if kind.startswith("qwen3"):  # Interleaved, these cover every pair, as real sections nearly do.
        fields["text_config"]["rope_parameters"]["mrope_section"] = [3, 3, 2]
    if kind == "qwen2_vl":
        fields["vision_config"] = {"depth": 1, "embed_dim": 32, "hidden_size": 64, "num_heads": 2}
    return AutoModelForImageTextToText.from_config(AutoConfig.for_model(kind, **fields))


def save(path, name="llama", dtype=torch.float32, **changes):
    """Write a random model and its tokenizer to `path`, the same on every call."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(1)
        model = _blank(name, changes)
        for tensor in model.state_dict().values():
            tensor += 0.1 * torch.randn_like(tensor)
    model.to(dtype).save_pretrained(path)
    byte_tokenizer().save_pretrained(path)
    return path


def run(program, *arguments):
    done = subprocess.run(
        [f"llama-{program}", *map(str, arguments)],
        capture_output=True,
        stdin=subprocess.DEVNULL,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-2000:]
    return done.stdout.decode()


def files(folder, model="model.gguf"):
    """The flags that load an export."""
    adapter = folder / "adapter.gguf"
    return ["-m", folder / model, *(["--lora", adapter] if adapter.exists() else []), "-t", 1]


def logits(folder, text=TEXT, decoded=False):
    """llama.cpp's tokens and their logits.

    It rounds the inputs of 4-bit weights to 8 bits. If `decoded`, it first turns the weights into
    float32, and then rounds nothing.
    """
    from gguf import GGUFReader

    model, out = "decoded.gguf" if decoded else "model.gguf", folder / "results.gguf"
    if decoded:
        run("quantize", "--allow-requantize", folder / "model.gguf", folder / model, "F32", 1)
    exactly = ["-ctk", "f32", "-ctv", "f32", "-fa", "off", "-fit", "off"]
    run("results", *files(folder, model), *exactly, "-c", 256, "-p", text, "-o", out)
    found = {t.name: torch.tensor(t.data.copy()) for t in GGUFReader(out).tensors}
    return found["tokens"].long(), found["logits"].view(len(found["tokens"]), -1)


def errors(model, folder, **how):
    """For each token, the distance of llama.cpp's logits from the model's, as a share of them."""
    tokens, theirs = logits(folder, **how)
    with torch.no_grad():
        ours = model.eval()(input_ids=tokens[None].to(model.device)).logits[0].float().cpu()
    return (theirs - ours).norm(dim=1) / ours.norm(dim=1)
