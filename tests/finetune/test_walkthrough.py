"""The commands of docs/walkthrough.md, with the real harness and the real llama.cpp."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from shardq.finetune import main
from shardq.finetune.settings.options import SAMPLE
from tests.finetune import tiny
from tests.hf import llama_cpp

PAGE = (tiny.ROOT / "docs/walkthrough.md").read_text(encoding="utf-8")


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)


def model_that_knows(chats, folder):
    """Sure enough of its replies that no rounding changes them."""
    model = AutoModelForCausalLM.from_pretrained(tiny.make_model(folder, initializer_range=0.02))
    tokenizer, optimizer = tiny.make_tokenizer(), torch.optim.AdamW(model.parameters(), 5e-3)
    samples = [tokenizer.apply_chat_template(chat, return_tensors="pt").input_ids for chat in chats]
    for _ in range(80):
        sum(model(ids, labels=ids).loss for ids in samples).backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    return folder


@llama_cpp.needed
def test_the_page_leads_to_the_same_reply_everywhere(tmp_path, monkeypatch, capsys):
    pytest.importorskip("lm_eval")
    monkeypatch.chdir(tmp_path)
    lines = [blocks("json")[0].strip(), *SAMPLE.read_text().splitlines()[1:3]]
    chats = [json.loads(line)["messages"] for line in lines]
    for name in ("chats.jsonl", "test.jsonl"):
        Path(name).write_text("\n".join(lines))
    Path("replies.yaml").write_text(blocks("yaml")[0])
    monkeypatch.setenv("MODEL", str(model_that_knows(chats, tmp_path / "base")))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "cache")}

    outputs = {}
    for line in "".join(blocks("sh")).splitlines():
        program, *words = shlex.split(os.path.expandvars(line))
        if program == "shardq":
            assert main(words) == 0, capsys.readouterr().err
            outputs[words[0]] = capsys.readouterr().out
            continue
        start = [sys.executable, "-m", program] if program == "lm_eval" else [program]
        done = subprocess.run(
            [*start, *words], input="", capture_output=True, text=True, env=os.environ | offline
        )
        assert done.returncode == 0, done.stderr
        outputs[program] = done.stdout

    reply = chats[0][1]["content"]
    tuned, plain = tiny.losses(outputs["eval"])["loss"]
    assert tuned < plain
    assert outputs["chat"] == f"{reply}\n"
    assert float(re.search(r"exact_match\W+([\d.]+)", outputs["lm_eval"])[1]) == 1
    assert f"{reply}\n" in outputs["llama-cli"]
