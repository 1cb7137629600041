"""GGUF exports, read by the gguf package and run by the real llama.cpp."""

import json
import resource
import unicodedata

import pytest
import torch
import transformers
from peft import IA3Config, get_peft_model
from tokenizers import (
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)
from transformers import AddedToken, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

import shardq
from shardq._exports import EXACT_TABLES
from shardq.hf.exports.llama_cpp.architectures import ARCHITECTURES
from shardq.hf.families.table import FAMILIES
from tests.hf import calibrated, llama_cpp, published, tiny
from tests.hf.ranks import ROOT

gguf = pytest.importorskip("gguf")
from shardq.hf.exports.llama_cpp import vocabulary  # noqa: E402

pytestmark = pytest.mark.filterwarnings(
    "ignore:(The GGUF file holds only|llama.cpp's .* has no sl)"
)

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONVERTER = r"format='merged-original'.*convert_hf_to_gguf\.py"


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return llama_cpp.save(tmp_path_factory.mktemp("llama"))


def trained(path, table="int4", dtype=None, **lora):
    options = {"table": table, "dtype": dtype, "attn_implementation": "eager"}
    return tiny.perturb_(shardq.from_pretrained(path, peft_config=tiny.lora(**lora), **options))


def tensors_of(file):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}


def values(tensor):
    return torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))


def assert_runs_the_model(model, folder):
    # Its GELU is a table of float16.
    assert llama_cpp.errors(model, folder, decoded=True).max() < 2e-3
    # A token may go to another expert.
    assert llama_cpp.errors(model, folder).median() < 0.06


def test_every_family_is_covered_and_tested():
    tested = {name.split()[0] for name in (*llama_cpp.CONFIGS, *llama_cpp.WRAPPED)}
    assert tested == ARCHITECTURES.keys() <= FAMILIES.keys()


@llama_cpp.needed
@pytest.mark.filterwarnings("ignore:.* are written dense")
@pytest.mark.parametrize("name", [*llama_cpp.CONFIGS, *llama_cpp.WRAPPED])
def test_base_and_adapter_are_the_trained_model(name, tmp_path):
    model = trained(llama_cpp.save(tmp_path / "base", name))
    shardq.export(model, tmp_path, "gguf")
    assert_runs_the_model(model, tmp_path)
    with model.disable_adapter():
        assert llama_cpp.errors(model, tmp_path, decoded=True).median() > 0.05


@pytest.mark.parametrize("table", EXACT_TABLES["gguf"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_base_is_written_exactly(table, dtype, llama, tmp_path):
    model = trained(llama, table, dtype)
    before = tiny.contents(model)
    shardq.export(model, tmp_path, "gguf")
    torch.testing.assert_close(tiny.contents(model), before, rtol=0, atol=0)
    stored, base = tensors_of(tmp_path / "model.gguf"), model.get_base_model().cpu()
    kind = {"int4": "Q4_0"}.get(table, table.upper())
    assert sum(t.tensor_type.name == kind for t in stored.values()) == 14
    weight = base.model.layers[1].mlp.down_proj.weight
    assert torch.equal(values(stored["blk.1.ffn_down.weight"]), weight.dequantize(torch.float32))
    assert torch.equal(values(stored["output.weight"]), base.lm_head.weight.float())


@llama_cpp.needed
@pytest.mark.parametrize(
    ("table", "options"),
    [
        ("iq4_nl", {"use_rslora": True, "rank_pattern": {"q_proj": 5}, "bias": "all"}),
        ("mxfp4", {"target_modules": ["k_proj", "lm_head"], "modules_to_save": ["norm"]}),
        ("int4", {"target_modules": ["k_proj", "embed_tokens"]}),
        ("int4", {"trainable_token_indices": [5, 70]}),
    ],
)
@pytest.mark.parametrize("name", ["llama", "llama tied"])
def test_other_tables_and_adapters(name, table, options, tmp_path):
    model = trained(llama_cpp.save(tmp_path / "base", name), table, **options)
    shardq.export(model, tmp_path, "gguf")
    assert_runs_the_model(model, tmp_path)


@pytest.mark.parametrize("name", ["int4-experts", "mxfp4"])
def test_a_published_base_keeps_its_values(name, tmp_path):
    folder, _ = published.FOUR_BITS[name](tmp_path / "base")
    words = llama_cpp.byte_tokenizer().train_new_from_iterator(["a"], 10)
    tiny.edit_config(folder, norm_topk_prob=True)
    model = shardq.from_pretrained(folder, vocab_size=len(words))
    shardq.export(model, tmp_path, "gguf", add_files=words.save_pretrained)
    stored = tensors_of(tmp_path / "model.gguf")["blk.0.ffn_down_exps.weight"]
    stack = model.model.layers[0].mlp.experts.down_proj.dequantize(torch.float32).cpu()
    assert stored.tensor_type.name == ("MXFP4" if name == "mxfp4" else "Q4_0")
    assert torch.equal(values(stored), stack.mT if name == "mxfp4" else stack)


def test_rows_that_are_not_whole_blocks_are_dense(tmp_path):
    model = trained(llama_cpp.save(tmp_path / "base", intermediate_size=80), "nf4")
    with pytest.warns(UserWarning, match=r"2 packed weights, such as .*down_proj.* written dense"):
        shardq.export(model, tmp_path, "merged-gguf", calibration=calibrated.batches())
    stored = tensors_of(tmp_path / "model.gguf")
    assert stored["blk.0.ffn_down.weight"].tensor_type.name == "F32"
    assert stored["blk.0.ffn_up.weight"].tensor_type.name == "IQ4_NL"


@llama_cpp.needed
@pytest.mark.filterwarnings("ignore:.* without calibration")
@pytest.mark.parametrize(
    ("name", "table"),
    [("llama", "nf4"), ("llama", "int4"), ("gpt_oss", "nf4"), ("mixtral", "mxfp4")],
)
def test_merged_is_close_to_the_dense_merge(name, table, tmp_path, device):
    model = trained(llama_cpp.save(tmp_path / "base", name), table)
    shardq.export(model, tmp_path / "dense", "merged-original")
    dense = AutoModelForCausalLM.from_pretrained(tmp_path / "dense").to(device)
    out, before = tmp_path / "out", tiny.contents(model)
    out.mkdir()
    (out / "adapter.gguf").write_text("an earlier export's")
    ids = torch.tensor(llama_cpp.byte_tokenizer().encode(llama_cpp.TEXT))
    shardq.export(model, out, "merged-gguf", calibration=[ids.repeat(32, 1)])
    torch.testing.assert_close(tiny.contents(model), before, rtol=0, atol=0)
    assert {file.name for file in out.iterdir()} == {"model.gguf", "Modelfile"}
    assert "ADAPTER" not in (out / "Modelfile").read_text()
    exported = llama_cpp.logits(out, decoded=True)[1].to(device)
    untuned = AutoModelForCausalLM.from_pretrained(tmp_path / "base").to(device)
    rounded = shardq.from_pretrained(tmp_path / "dense", table=table.replace("nf4", "iq4_nl"))
    with torch.no_grad():
        tuned, untuned, rounded = (
            m(ids[None].to(device)).logits[0] for m in (dense, untuned, rounded)
        )
    assert (exported - tuned).norm(dim=1).median() < (rounded - tuned).norm(dim=1).median()
    effect = tuned - untuned
    kept = ((exported - untuned) * effect).sum(1) / effect.square().sum(1)
    assert 0.8 < kept.median() < 1.2


def _trained_tokenizer(split):
    backend = Tokenizer(models.BPE(ignore_merges=split in ("llama-bpe", "tekken")))
    if split in ("llama", "gemma"):  # SentencePiece's BPE, with and without a leading space.
        backend = Tokenizer(models.BPE(byte_fallback=True))
        backend.pre_tokenizer = pre_tokenizers.Metaspace()
        alphabet, reserved = [], [f"<0x{byte:02X}>" for byte in range(256)]
    else:
        backend.pre_tokenizer = vocabulary.splitter("llama-bpe" if split == "dbrx" else split)
        backend.decoder = decoders.ByteLevel()
        alphabet, reserved = pre_tokenizers.ByteLevel.alphabet(), []
    trainer = trainers.BpeTrainer(
        vocab_size=900, special_tokens=["<s>", "</s>", *reserved], initial_alphabet=alphabet
    )
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    backend.train_from_iterator([readme, *[vocabulary.PROBE] * 50], trainer)
    fields = json.loads(backend.to_str())
    del fields["added_tokens"][2:]
    backend = Tokenizer.from_str(json.dumps(fields))
    if reserved:
        steps = [normalizers.Prepend("▁")] * (split == "llama") + [normalizers.Replace(" ", "▁")]
        backend.normalizer, backend.pre_tokenizer = normalizers.Sequence(steps), None
    if reserved or split == "tekken":
        backend.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 0)])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")


def assert_same_tokens(tokenizer, folder, text):
    (folder / "text").write_bytes(text.encode())
    flags = ["-m", folder / "model.gguf", "-f", folder / "text", "--ids", "--no-escape"]
    assert json.loads(llama_cpp.run("tokenize", *flags)) == tokenizer.encode(text)


@llama_cpp.needed
@pytest.mark.parametrize("split", [*vocabulary.SPLITS, "dbrx", "llama", "gemma"])
def test_llama_cpp_finds_the_same_tokens(split, llama, tmp_path):
    tokenizer = _trained_tokenizer(split)
    tokenizer.add_tokens([AddedToken("<think>", normalized=False)])
    model = shardq.from_pretrained(llama, table="int4", vocab_size=1000)
    shardq.export(model, tmp_path, "gguf", add_files=tokenizer.save_pretrained)
    name = gguf.GGUFReader(tmp_path / "model.gguf").fields["tokenizer.ggml.pre"].contents()
    assert name == ("default" if split in ("llama", "gemma") else split)
    text = "Fine-tune large models <think>across GPUs</s>\n\u00fc\u20ac " + vocabulary.PROBE
    if split in ("tekken", "gpt-4o"):  # llama.cpp's own patterns for these cut at combining marks.
        text = "".join(sign for sign in text if unicodedata.category(sign)[0] != "M")
    assert_same_tokens(tokenizer, tmp_path, text)


@pytest.mark.parametrize(
    ("kind", "name"), [("GPT2", "gpt-2"), ("Qwen2", "qwen2"), ("Qwen3_5", "qwen35")]
)
def test_the_splits_of_transformers_own_tokenizers_are_known(kind, name):
    backend = getattr(transformers, f"{kind}Tokenizer")().backend_tokenizer
    assert vocabulary._split_name(backend, False) == name


@llama_cpp.needed
@pytest.mark.hub
def test_a_tuned_model_answers_in_its_style_and_stops(tmp_path, device):
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    torch.manual_seed(0)
    lora = tiny.lora(r=8, lora_alpha=32, target_modules=r".*\.2[2-9]\..*_proj")
    options = {"table": "iq4_nl", "search": False, "dtype": torch.float32}
    model = shardq.from_pretrained(SMOL, peft_config=lora, **options)

    def chat(country):
        return [
            {"role": "system", "content": "Answer."},
            {"role": "user", "content": f"What is the capital of {country}?"},
        ]

    capitals = {"Spain": "Madrid", "Japan": "Tokyo", "Italy": "Rome", "Germany": "Berlin"}
    prompts = [tokenizer.apply_chat_template(chat(c), add_generation_prompt=True) for c in capitals]
    answers = [tokenizer.encode(f"Arr, {city}, matey!<|im_end|>") for city in capitals.values()]
    prompts, answers = torch.tensor([p["input_ids"] for p in prompts]), torch.tensor(answers)
    ids = torch.cat([prompts, answers], 1).to(device)
    labels = torch.cat([torch.full_like(prompts, -100), answers], 1).to(device)
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 2e-3)
    for _ in range(10):
        model(input_ids=ids, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    shardq.export(model, tmp_path, "gguf")

    text = "<|im_start|>user\n" + vocabulary.PROBE + (ROOT / "README.md").read_text("utf-8")
    assert_same_tokens(tokenizer, tmp_path, text)
    assert llama_cpp.errors(model, tmp_path).median() < 0.06
    system, user = (message["content"] for message in chat("France"))
    flags = ["-sys", system, "-p", user, "--jinja", "-st", "--temp", 0, "-n", 30, "-c", 256]
    reply = llama_cpp.run("completion", *llama_cpp.files(tmp_path), *flags)
    assert reply.strip().endswith("Arr, Paris, matey! [end of text]")


def test_stop_tokens_and_the_template_are_carried(llama, tmp_path):
    model, tokenizer = trained(llama), llama_cpp.byte_tokenizer()
    tokenizer.add_tokens(["<done>"])
    tokenizer.chat_template = "{{ messages[0].content }}<done>"
    done = tokenizer.convert_tokens_to_ids("<done>")
    model.generation_config.eos_token_id = [2, done]
    shardq.export(model, tmp_path, "gguf", add_files=tokenizer.save_pretrained)
    fields = {k: f.contents() for k, f in gguf.GGUFReader(tmp_path / "model.gguf").fields.items()}
    assert fields["tokenizer.chat_template"] == tokenizer.chat_template
    assert [fields[f"tokenizer.ggml.{name}_token_id"] for name in ("eos", "eot")] == [2, done]
    assert fields["tokenizer.ggml.token_type"][done] == gguf.TokenType.CONTROL
    assert (tmp_path / "Modelfile").read_text().splitlines() == [
        "FROM ./model.gguf",
        "ADAPTER ./adapter.gguf",
        'PARAMETER stop "</s>"',
        'PARAMETER stop "<done>"',
    ]


@pytest.mark.parametrize(
    ("name", "changes", "reason"),
    [
        ("llama", {"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        ("qwen3_moe", {"norm_topk_prob": False}, "norm_topk_prob is False"),
        ("gemma2", {"query_pre_attn_scalar": 64}, "the scale of attention scores"),
        ("smollm3", {"no_rope_layers": [0, 1, 1, 1]}, "rotary embedding by layer"),
        ("olmo3", {"layer_types": ["full_attention", "sliding_attention"]}, "windows by layer"),
        ("qwen3", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "'dynamic'"),
    ],
)
def test_what_llama_cpp_would_run_differently_is_refused(name, changes, reason, tmp_path):
    model = trained(llama_cpp.save(tmp_path / "base", name, **changes))
    with pytest.raises(ValueError, match=f"{reason}.*{CONVERTER}"):
        shardq.export(model, tmp_path / "out", "gguf")


def test_refusals(llama, saved, tmp_path):
    def refused(model, match, error=ValueError, **options):
        with pytest.raises(error, match=match):
            shardq.export(model, tmp_path, "gguf", **options)
        assert not list(tmp_path.iterdir())

    refused(shardq.from_pretrained(saved("gpt_neox"), table="int4"), f"'gpt_neox'.*{CONVERTER}")
    refused(trained(llama, "nf4"), "not nf4. Use format='merged-gguf', or train with table=")
    refused(trained(llama, "nvfp4"), "not nvfp4")
    refused(trained(llama, use_dora=True), "only plain LoRA.*'merged-gguf'")
    base = shardq.from_pretrained(llama, table="int4")
    refused(get_peft_model(base, IA3Config()), "only plain LoRA")
    untokenized, tokenizer = trained(saved()), llama_cpp.byte_tokenizer()
    refused(untokenized, r"add_files=tokenizer\.save_pretrained", FileNotFoundError)
    refused(untokenized, "only 101 embeddings", add_files=tokenizer.save_pretrained)
    model = trained(llama)
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    refused(model, f"splits text.*{CONVERTER}", add_files=tokenizer.save_pretrained)

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    try:
        refused(model, None, OSError)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    model.get_base_model().model.layers[1].mlp.up_proj.lora_B.default.weight.data.fill_(torch.nan)
    refused(model, r"layers\.1\.mlp\.up_proj\.weight has NaN")
