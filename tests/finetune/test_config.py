"""`--config`, the config that a run writes, and the `shardq` command."""

import os
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import yaml
from hypothesis import given
from hypothesis import strategies as st

from shardq.finetune import launch, main
from shardq.finetune.settings.options import parse
from shardq.finetune.settings.repeat import config_text
from tests.finetune.tiny import ROOT, metrics


@pytest.fixture
def from_file(tmp_path):
    def read(text, *flags, encoding="utf-8"):
        (tmp_path / "run.yaml").write_bytes(text.encode(encoding))
        return parse(["--config", str(tmp_path / "run.yaml"), *flags])

    return read


@pytest.mark.parametrize(
    ("text", "flags"),
    [
        ("lr: 2e-4\nseq-len: 128", "--lr 2e-4 --seq-len 128"),
        ("---\r\n# mine\r\nLora_Rank: '8'\r\n\r\n--dtype: BF16\r\n", "--lora-rank 8 --dtype bf16"),
        ("pack: false\ndora: Yes\ncompile: off", "--no-pack --dora --no-compile"),
        ("no-pack: true\nsteps:\nadapter: null\nexport: []", "--no-pack"),
        ("data: a.jsonl\nexport: merged", "--data a.jsonl --export merged"),
        ("data:\n  - a.jsonl\n  - b.csv", "--data a.jsonl b.csv"),
        ("lora-targets: q_proj, v_proj", "--lora-targets q_proj v_proj"),
        ("columns: {prompt: query}", "--columns prompt=query"),
        ("columns: [prompt=query]", "--columns prompt=query"),
        (
            "out: 007\nadd-tokens: [no, 1.50, null, '[A]']",
            "--out 007 --add-tokens no 1.50 null [A]",
        ),
        ("out: ~/run", f"--out {os.path.expanduser('~/run')}"),
        ("# nothing", ""),
        ("add_tokens: <a> <b>", "--add-tokens <a> <b>"),
        ("add_tokens: |\n  <a>\n  <b>\n", "--add-tokens <a> <b>"),
        ("columns: prompt=q completion=r", "--columns prompt=q completion=r"),
        ("columns: [prompt=q completion=r]", "--columns prompt=q completion=r"),
        ("columns: prompt = q, completion = r", "--columns prompt=q completion=r"),
        ("data: a.csv, b/c\ndata-weights: 2 0.5", "--data a.csv b/c --data-weights 2 0.5"),
    ],
)
def test_a_config_means_what_the_flags_do(from_file, text, flags):
    assert from_file(text) == parse(flags.split())


def test_paths_are_expanded_as_a_shell_would(from_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PLACE", "/some/where")
    for name in ("b.csv", "a.csv", "my a.csv b.txt", "$PLACE.txt"):
        Path(name).touch()
    options = from_file(
        "out: $PLACE/run\nmodel: ${PLACE}/m\ndata: '?.csv'\neval-data: my a.csv b.txt\n"
        "prompts: $PLACE.txt\ncolumns: text=Body Text"
    )
    assert (options.out, options.model) == (Path("/some/where/run"), "/some/where/m")
    assert (options.data, options.eval_data) == (("a.csv", "b.csv"), ("my a.csv b.txt",))
    assert (options.prompts, options.columns) == (Path("$PLACE.txt"), (("text", "body text"),))


@pytest.mark.parametrize("key", ["data", "eval_data", "chat_template", "prompts", "model"])
def test_a_missing_path_names_its_key_and_where_it_looked(
    llama, tmp_path, monkeypatch, capsys, key
):
    monkeypatch.chdir(tmp_path)
    Path("run.yaml").write_text(yaml.safe_dump({"model": str(llama), key: "a/b/c.txt"}))
    assert main(["--config", "run.yaml", "--dry-run"]) == 1
    assert f", {key}: no such file or folder: {tmp_path}/a/b/c.txt" in capsys.readouterr().err


def test_a_flag_fills_in_a_templates_blank(from_file):
    assert from_file("data:\nout: ''", "--data=a", "--out=b") == parse(["--data=a", "--out=b"])


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("--lora-rnak 8", "--lora-rank"),
        ("--data a --seq_len=8", "--seq-len"),
        ("--learning-rate 1e-4", "--lr"),
        ("-steps 3", "--steps"),
        ("--nopack", "--no-pack"),
    ],
)
def test_a_mistyped_flag_gets_a_suggestion(capsys, typed, meant):
    with pytest.raises(SystemExit, match="2"):
        parse(typed.split())
    assert capsys.readouterr().err.endswith(f"the nearest is {meant}\n")


@pytest.mark.parametrize("file", sorted(ROOT.glob("examples/configs/*")), ids=lambda p: p.name)
def test_the_example_configs_are_read_whole(file):
    keys = {key.replace("-", "_") for key in yaml.safe_load(file.read_text())}
    assert parse(["--config", str(file)]).given == keys


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_encodings_that_editors_save(from_file, encoding):
    assert from_file("add-tokens: [søk]", encoding=encoding).add_tokens == ("søk",)


def test_flags_override_the_config(from_file):
    text = "lr: 0.5\nepochs: 2\neval-size: 4\ndora: true\nlora-rank: 4\ndata: [a, b]"
    flags = "--lr 0.25 --steps 3 --eval-data e --no-dora --data c"
    assert from_file(text, *flags.split()) == parse([*flags.split(), "--lora-rank", "4"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("lr: 1\nlora-rnak: 8", "line 2, lora-rnak: no such key; the nearest is lora-rank"),
        ("learning_rate: 1", "the nearest is lr"),
        ("seq_len: 8\nseq-len: 9", "line 2, seq-len: it is set twice"),
        ("lr: 0,1", "line 1, lr: '0,1' is not a number"),
        ("dora: maybe", "'maybe' is not true or false"),
        ("dtype: fp8", "not one of bf16, fp16, fp32"),
        ("lr: [1, 2]", "give one value"),
        ("add-tokens:\n- [PAD]", "quotes around brackets"),
        ("steps: 1\nepochs: 1", "--steps or --epochs, not both"),
        ("lr: 1\ndata:", "line 2, data: it has no value"),
        ("data: []", "data: it has no value"),
        ("model:", "model: it has no value"),
        ('out: ""', "out: the path is empty"),
        ('data: [""]', "data: the path is empty"),
        ("out: $NOT_SET_ANYWHERE/run", "out: $NOT_SET_ANYWHERE is not set"),
        ("add-tokens: <a>, <b>", "add-tokens: '<a>, <b>' may be one token or several"),
        ("add-tokens: '[A] [B]'", "add-tokens: '[A] [B]' may be one token or several"),
        ("data: a.csv\ndata-weights: 0,5", "'0,5' is not a number"),
        ("lr=1", "must hold lines such as"),
        ("data:\n\t- a", "cannot read --config"),
    ],
)
def test_a_bad_config_is_explained(from_file, capsys, text, message):
    with pytest.raises(SystemExit, match="2"):
        from_file(text)
    assert message in capsys.readouterr().err


@given(tokens=st.lists(st.text(min_size=1), min_size=1, max_size=3), lr=st.floats(0, 1))
def test_what_is_written_is_read_back(tmp_path_factory, tokens, lr):
    options = parse(["--out", "/no/such", "--columns", "prompt=q", "--no-pack", "--no-compile"])
    options = replace(options, add_tokens=tuple(tokens), lr=lr)
    file = tmp_path_factory.getbasetemp() / "written.yaml"
    file.write_bytes(config_text(options).encode())
    assert replace(parse(["--config", str(file)]), given=options.given) == options


@pytest.mark.slow_on_cpu
def test_a_run_repeats_from_its_config_in_another_directory(flags, llama, tmp_path, monkeypatch):
    monkeypatch.chdir(llama.parent)
    first, second = tmp_path / "first", tmp_path / "second"
    assert main([*flags, "--model", llama.name, "--steps", "2", "--out", str(first)]) == 0
    monkeypatch.chdir(tmp_path)
    assert main(["--config", "first/repeat.yaml", "--out", "second", "--cache-dir", "cache"]) == 0
    assert metrics(second) == metrics(first)
    assert "micro-batch-size" not in yaml.safe_load((first / "repeat.yaml").read_text())


@pytest.mark.parametrize(
    ("gpus", "typed", "ranks"),
    [
        *((4, "--steps 2", "4"), (1, "--steps 2", None), (0, "--steps 2", None)),
        *((4, "--plan 2", None), (4, "eval run", "4"), (4, "chat run", None)),
    ],
)
def test_the_command_starts_a_rank_for_each_gpu(monkeypatch, gpus, typed, ranks):
    started = []
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(os, "execv", lambda _, words: started.append(words))
    monkeypatch.setattr(launch.finetune, "main", started.append)
    arguments = typed.split()
    monkeypatch.setattr(sys, "argv", ["shardq", *arguments])
    launch.main()
    (words,) = started
    if ranks:
        assert f"torch.distributed.run --nproc-per-node {ranks} " in " ".join(words)
        assert words[-3:] == ["shardq.finetune", *arguments]
    else:
        assert words == arguments
