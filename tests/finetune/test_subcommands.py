"""`shardq export`, `shardq chat` and `shardq eval`, against the run that made the adapter."""

import io
import json
import shutil
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from shardq import to_nf4
from shardq.finetune import main
from shardq.finetune.console import printable
from shardq.finetune.settings.options import SAMPLE, TABLES
from tests.finetune import tiny
from tests.finetune.tiny import losses, metrics
from tests.jobs import Job

QUESTIONS = ["What is a knot?", "And a sail?"]


@pytest.fixture(autouse=True)
def _own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "subcommands"))


@pytest.fixture(scope="module")
def run(flags, tmp_path_factory):
    """A calibrated run with a token of its own, shared between tests: do not change it."""
    out = tmp_path_factory.mktemp("calibrated") / "run"
    more = "--steps 4 --lr 0.01 --calibrate 8 --add-tokens Ahoy --export merged merged-bitsandbytes"
    assert main([*flags, *more.split(), "--out", str(out)]) == 0
    return out


@pytest.fixture
def shardq(capsys):
    """Runs the command. Gives its output, or its errors if it is to fail."""

    def call(*words, status=0):
        capsys.readouterr()
        try:
            found = main(list(map(str, words)))
        except SystemExit as stop:
            found = stop.code
        output = capsys.readouterr()
        assert found == status, output.err
        return output.err if status else output.out

    return call


def logged(run):
    values = list(metrics(run, "eval_loss").values())
    return pytest.approx((values[-1], values[0]), abs=1e-4)


def assert_same_weights(one, other):
    ours, theirs = (load_file(folder / "model.safetensors") for folder in (one, other))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_eval_gives_the_runs_last_loss_and_its_first(run, shardq):
    assert losses(shardq("eval", run))["loss"] == logged(run)


@pytest.mark.parametrize(
    "more",
    [
        "--dora --cpu-offload",
        pytest.param("--train-modules embed_tokens norm", marks=pytest.mark.slow),
        pytest.param("--quantize-embeddings --add-tokens Ahoy", marks=pytest.mark.slow),
        pytest.param("--table int4 --calibrate 4 --model EXPERTS", marks=pytest.mark.slow),
    ],
)
def test_eval_turns_off_all_that_was_trained(flags, shardq, tmp_path, more):
    sizes = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    experts = tiny.make_model(tmp_path / "experts", "qwen3_moe", **sizes)
    words = more.replace("EXPERTS", str(experts)).split()
    shardq(*flags, *words, "--steps", "2", "--out", tmp_path / "run")
    output = shardq("eval", tmp_path / "run", *{"--cpu-offload"} & set(words))
    assert losses(output)["loss"] == logged(tmp_path / "run")


def test_eval_counts_every_sample_of_each_file(run, shardq, tmp_path):
    texts = {"a.txt": ["Reef the sail now.", "Coil the rope."], "b.txt": ["The tide turns."]}
    for name, lines in texts.items():
        (tmp_path / name).write_text("\n".join(lines))
    found = losses(shardq("eval", run / "adapter", "--data", *(tmp_path / n for n in texts)))
    model = AutoModelForCausalLM.from_pretrained(run / "merged")
    tokenizer = AutoTokenizer.from_pretrained(run / "merged")

    def loss(lines):
        samples = [torch.tensor([[*tokenizer(line).input_ids, 1]]) for line in lines]
        sums = [model(ids, labels=ids).loss.item() * (ids.numel() - 1) for ids in samples]
        return sum(sums) / sum(ids.numel() - 1 for ids in samples)

    expected = {f"loss/{name}": loss(lines) for name, lines in texts.items()}
    expected["loss"] = loss([line for lines in texts.values() for line in lines])
    assert {name: both[0] for name, both in found.items()} == pytest.approx(expected, abs=2e-4)


def test_eval_of_preferences_is_against_the_base(flags, shardq, tmp_path):
    data = SAMPLE.with_name("preferences.jsonl")
    shardq(*flags, "--data", data, "--dpo-beta", "0.1", "--steps", "2", "--out", tmp_path)
    found = losses(shardq("eval", tmp_path))
    assert found["loss"] == logged(tmp_path)
    assert found["margin"] == pytest.approx((metrics(tmp_path, "eval_margin")[2], 0), abs=1e-4)


@pytest.mark.parametrize("format", ["merged", "merged-bitsandbytes"])
def test_export_writes_what_the_run_would_have(run, shardq, tmp_path, format):
    shardq("export", run, "--format", format, "--out", tmp_path)
    assert_same_weights(tmp_path, run / format)
    for name in ("generation_config.json", "tokenizer.json", "chat_template.jinja"):
        assert (tmp_path / name).read_bytes() == (run / format / name).read_bytes()


def test_formats_for_servers_are_alike_from_the_run_and_after_it(flags, shardq, tmp_path):
    pytest.importorskip("gguf")
    formats = "gguf merged-gguf compressed-tensors merged-compressed-tensors merged-original"
    run, short = tmp_path / "run", [*flags, "--steps", "2", "--out", tmp_path / "run"]
    assert "--export gguf: " in shardq(*short, "--export", "gguf", status=1)
    assert not metrics(run)
    shardq(*short, "--table", "int4", "--calibrate", "4", "--export", *formats.split())
    for format in formats.split():
        shardq("export", run, "--format", format, "--out", tmp_path / format)
        files = [*(run / format).glob("*.gguf"), *(run / format).glob("*.safetensors")]
        assert files
        for file in files:
            assert file.read_bytes() == (tmp_path / format / file.name).read_bytes(), file


def test_a_folder_named_like_a_new_format_is_left_to_the_user(flags, shardq, tmp_path):
    (tmp_path / "gguf").mkdir()
    (tmp_path / "gguf/model.gguf").write_text("mine")
    short = [*flags, "--steps", "1", "--table", "int4", "--out", tmp_path, "--resume"]
    shardq(*short)
    assert "gguf is not this run's" in shardq(*short, "--export", "gguf", status=1)
    assert (tmp_path / "gguf/model.gguf").read_text() == "mine"


def test_export_replaces_only_its_own(run, shardq, llama, tmp_path):
    export = "export", run, "--format", "merged", "--out"
    for _ in range(2):
        shardq(*export, tmp_path / "new")
    mine = shutil.copytree(llama, tmp_path / "mine")
    for taken in (mine, run, run / "merged", run / "best"):
        assert "not from an earlier export" in shardq(*export, taken, status=1)
    other = shardq(*export, tmp_path / "new", "--format", "bitsandbytes", status=1)
    assert "not from an earlier export as bitsandbytes" in other
    assert_same_weights(mine, llama)


def test_an_adapter_finds_its_calibrated_base_or_says_so(run, shardq, tmp_path):
    adapter = shutil.copytree(run / "adapter", tmp_path / "copy")
    export = "export", adapter, "--format", "merged", "--out", tmp_path / "merged"
    shardq(*export)
    assert_same_weights(tmp_path / "merged", run / "merged")
    assert "pass --data" in shardq(*export[:3], "merged-bitsandbytes", "--out=new", status=1)
    assert "name the data with --data" in shardq("eval", adapter, status=1)

    file = adapter / "shardq-base.json"
    record = json.loads(file.read_text()) | {"calibrated_base": str(tmp_path / "gone")}
    file.write_text(json.dumps(record))
    assert "copy the run's calibrated-base" in shardq(*export, status=1)
    assert "not those that the adapter was trained on" in shardq(*export, "--uncalibrated")
    shutil.copytree(run / "calibrated-base", adapter / "calibrated-base")
    assert "warning" not in shardq(*export)
    assert_same_weights(tmp_path / "merged", run / "merged")

    for change, message in (({"version": 2}, "newer shardq"), ({"settings": {}}, "is damaged")):
        file.write_text(json.dumps(record | change))
        assert message in shardq(*export, status=1)


def test_a_base_that_has_changed_is_refused(flags, llama, shardq, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    base = shutil.copytree(llama, tmp_path / "base")
    shardq(*flags, "--model", "base", "--steps", "1", "--out", "run")
    monkeypatch.chdir("run")  # Where the relative path that the adapter records leads nowhere.
    tiny.make_model(base, initializer_range=0.2)
    assert f"trained on; restore {base}" in shardq("eval", ".", status=1)
    assert losses(shardq("eval", ".", "--model", llama))["loss"] == logged(".")


@pytest.mark.parametrize(
    "table", ["int4", *(pytest.param(name, marks=pytest.mark.slow) for name in TABLES[2:])]
)
def test_the_table_stays_with_the_run_and_its_adapters(flags, shardq, tmp_path, table):
    run, short = tmp_path / "run", [*flags, "--steps", "2"]
    assert f"per {table.upper()} weight" in shardq(*short, "--table", table, "--out", run)
    resume = "--out", run, "--resume", "--steps", "3"
    assert f"table was {table}, not nf4" in shardq(*resume, "--table", "nf4", status=1)
    assert "resumed   after step 2" in shardq(*resume)
    assert losses(shardq("eval", run))["loss"] == logged(run)
    assert "not those that the adapter" in shardq("eval", run, "--table", "nf4")

    shardq(*short, "--adapter", run / "adapter", "--out", tmp_path / "next")
    assert metrics(tmp_path / "next", "eval_loss")[0] == pytest.approx(metrics(run, "eval_loss")[3])
    shardq("export", run, "--format", "merged", "--out", tmp_path / "merged")
    merged, dense = (
        load_file(Path(folder, "model.safetensors")) for folder in (tmp_path / "merged", flags[1])
    )
    lora, name = load_file(run / "adapter/adapter_model.safetensors"), "model.layers.0.mlp.up_proj"
    down, up = (lora[f"base_model.model.{name}.lora_{part}.weight"] for part in "AB")
    base = to_nf4(dense[f"{name}.weight"], table=table).dequantize()
    torch.testing.assert_close(merged[f"{name}.weight"], base + 2 * up @ down)


def test_an_adapter_from_peft_alone(llama, shardq, tmp_path):
    lora = LoraConfig(target_modules=["q_proj"], task_type="CAUSAL_LM", init_lora_weights=False)
    get_peft_model(AutoModelForCausalLM.from_pretrained(llama), lora).save_pretrained(tmp_path)
    output = shardq("eval", tmp_path, "--data", SAMPLE)
    tuned, plain = losses(output)["loss"]
    assert "taken to be uncalibrated, with --table nf4" in output and tuned != plain


def stock_replies(run, questions, system=()):
    model = AutoModelForCausalLM.from_pretrained(run / "merged")
    tokenizer = AutoTokenizer.from_pretrained(run / "merged")
    chat, replies = [{"role": "system", "content": text} for text in system], []
    for question in questions:
        chat.append({"role": "user", "content": question})
        ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        new = model.generate(**ids, max_new_tokens=6)[0, ids.input_ids.shape[1] :]
        replies.append(tokenizer.decode(new, skip_special_tokens=True))
        chat.append({"role": "assistant", "content": replies[-1]})
    return "".join(f"{printable(reply)}\n" for reply in replies)


def test_chat_remembers_until_told_to_forget(run, shardq, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("{0}\n\n{1}\r\n/new\n{1}".format(*QUESTIONS)))
    output = shardq("chat", run, "--max-new-tokens", "6", "--system", "Be brief.")
    chats = QUESTIONS, QUESTIONS[1:]
    assert output == "".join(stock_replies(run, chat, ["Be brief."]) for chat in chats)


def test_chat_streams_and_samples_by_its_seed(run, shardq, monkeypatch):
    chat = "chat", run, "--prompt", QUESTIONS[0], "--max-new-tokens", "24", "--temperature", "1"
    first, pieces = shardq(*chat), []
    assert shardq(*chat, "--seed", "1") != first
    monkeypatch.setattr("sys.stdout.flush", lambda: pieces.append(None))
    assert shardq(*chat) == first and len(pieces) > 3


def test_chat_stays_within_the_models_positions(run, shardq, monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.StringIO(f"{'# ' * 70}\n" * 2))
    assert main(["chat", str(run), "--max-new-tokens", "6"]) == 0
    output = capsys.readouterr()
    assert "oldest message" in output.err
    assert output.out == 2 * stock_replies(run, ["# " * 70])
    assert "256 positions" in shardq("chat", run, "--prompt", "# " * 300, status=1)


@pytest.mark.parametrize(
    "subcommand",
    ["eval", *(pytest.param(name, marks=pytest.mark.slow_on_cpu) for name in ("export", "chat"))],
)
def test_two_ranks_give_the_same(run, tmp_path, subcommand):
    words = {
        "export": ["--format", "merged", "--out", tmp_path],
        "chat": ["--prompt", QUESTIONS[0], "--max-new-tokens", 6],
    }.get(subcommand, [])
    job = Job("examples/train.py", subcommand, run, *words, ranks=2)
    try:
        output = job.finish()
    finally:
        job.close()
    if subcommand == "export":
        assert_same_weights(tmp_path, run / "merged")
    elif subcommand == "chat":
        assert output.count(stock_replies(run, QUESTIONS[:1])) == 1
    else:
        assert losses(output)["loss"] == logged(run)


def test_mistakes_are_named(run, shardq, tmp_path):
    for words, message in (
        (["exprot", run], "the nearest is export"),
        (["export", run], "needs --format and --out"),
        (["export", run, "--format", "onnx"], "not one of merged"),
        (["chat"], "required: ADAPTER"),
        (["chat", run, "--temprature", "1"], "the nearest is --temperature"),
    ):
        assert message in shardq(*words, status=2)
    assert "no such adapter or run" in shardq("chat", tmp_path / "lost", status=1)
    assert "holds neither" in shardq("chat", run / "merged", status=1)
    assert "a.txt: no such file" in shardq("eval", run, "--data", tmp_path / "a.txt", status=1)
    shutil.copy(run / "run.json", tmp_path)
    assert "has no adapter yet" in shardq("chat", tmp_path, status=1)
    assert "needs held-out data" in shardq("chat", tmp_path / "best", status=1)


def test_the_card_names_the_table_of_a_4_bit_checkpoint(flags, shardq, tmp_path):
    base, short = tmp_path / "first/compressed-tensors", [*flags, "--steps", "1"]
    shardq(*short, "--table", "int4", "--export", base.name, "--out", base.parent)
    shardq(*short, "--model", base, "--out", tmp_path / "next")
    assert "4-bit table: `int4`" in (tmp_path / "next/adapter/README.md").read_text()
