"""What the data means for a whole run: stopping, resuming and the terminal."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from shardq.data import released
from shardq.data.tokenize.tokens import load_tokenizer
from shardq.finetune import main
from tests.data.templates import CHATS
from tests.finetune import tiny

STORED_RUN = Path(__file__).parents[1] / "fixtures" / "run-v1"


def write(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def run(model, data, out, flags=""):
    where = f"--model {model} --data {data} --out {out} --cache-dir {out.parent}/cache"
    return main(f"{where} --seq-len 32 --eval-size 0 --sample-tokens 0 {flags}".split())


def test_a_tuned_base_model_stops_by_itself(tmp_path, capsys):
    base = tiny.make_model(tmp_path / "base", end_tokens=[1])
    data = write(tmp_path / "a.jsonl", [{"prompt": "Tide?", "completion": "High."}])
    out = tmp_path / "out"
    assert run(base, data, out, "--steps 30 --lr 0.01 --export merged bitsandbytes") == 0
    output = capsys.readouterr().out
    assert "answers end with <|end|>" in output and "cannot learn" not in output

    tokenizer = AutoTokenizer.from_pretrained(out / "adapter")
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": "Tide?"}], add_generation_prompt=True, return_tensors="pt"
    )

    def reply(model):
        ids = model.generate(**prompt, max_new_tokens=20)
        return tokenizer.decode(ids[0, prompt["input_ids"].shape[1] :])

    adapted = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), out / "adapter")
    assert reply(adapted) == "High.<|end|></s>"
    assert reply(AutoModelForCausalLM.from_pretrained(out / "merged")) == "High.<|end|>"
    for kind in ("adapter", "merged", "bitsandbytes"):
        assert GenerationConfig.from_pretrained(out / kind).eos_token_id == [1, 3]


def test_an_untrained_stop_token_is_named_before_training(tmp_path, capsys):
    base = tiny.make_model(tmp_path / "base", end_tokens=[1])
    model = AutoModelForCausalLM.from_pretrained(base)
    with torch.no_grad():
        model.lm_head.weight[[2, 3, 510]] = 1e-6 * torch.randn(3, 64)
    model.save_pretrained(base)
    data = write(tmp_path / "a.jsonl", [{"prompt": "Tide?", "completion": "High."}])
    assert run(base, data, tmp_path / "out", "--steps 1") == 0
    assert "row for <|end|> is untrained, like that of 2 other tokens" in capsys.readouterr().out


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """The release's run, with fields in its data that the release passed over."""
    monkeypatch.chdir(shutil.copytree(STORED_RUN, tmp_path / "stored"))
    records = list(map(json.loads, Path("data.jsonl").read_text().splitlines()))
    records[0]["messages"][1]["loss"] = False
    write(Path("data.jsonl"), records)
    flags = (
        "--model model --data data.jsonl --out run --cache-dir cache --batch-size 4 --seq-len 64 "
        "--lr 0.01 --lora-rank 2 --dtype fp32 --sample-tokens 0 --resume --steps"
    )
    return records, lambda steps, *more: main([*flags.split(), str(steps), *more])


def test_a_released_run_goes_on_with_corrected_masks(stored, capsys):
    records, resume = stored
    assert resume(4) == 0
    output = capsys.readouterr().out
    assert "resumed   after step 3" in output and "corrects its tokens or loss masks" in output
    assert "eos_token_id=[1, 3]" in output
    assert resume(5) == 0
    output = capsys.readouterr().out
    assert "resumed   after step 4" in output and "corrects" not in output
    records[1]["messages"][1]["loss"] = False
    write(Path("data.jsonl"), records)
    assert resume(6) == 1
    assert "data was" in capsys.readouterr().err


def test_a_released_run_refuses_other_data(stored, capsys):
    records, resume = stored
    assert resume(4, "--eval-size", "9") == 1
    records[1]["messages"][1]["content"] += "!"
    write(Path("data.jsonl"), records)
    assert resume(4) == 1
    assert capsys.readouterr().err.count("data was d33701c1875de4ee/57") == 2


def test_the_released_fingerprint_keeps_its_mistakes(tmp_path):
    """shardq 0.1.0 itself gave this value, for records that are now read in another way."""
    question = {"role": "user", "content": "Tide? <|end|>"}
    records = [
        {"instruction": "Tide?", "input": 0, "output": "High.", "history": [["a", "b"]]},
        {"prompt": "Tide?", "input": "a", "context": "b", "completion": "High.", "system": "S"},
        {"messages": [question, {"role": "assistant", "content": "High.", "weight": "0"}] * 9},
        {"conversations": [question, {"from": "function_call", "value": '{"name": "gauge"}'}]},
        {"text": "wind and water " * 30},
    ]
    tokenizer = load_tokenizer(str(STORED_RUN / "model"))
    found = released.fingerprint([str(write(tmp_path / "a.jsonl", records))], tokenizer, 64)
    assert str(found) == "3b27432df80cea75"


def test_escape_codes_do_not_reach_the_terminal(llama, tmp_path, capsys):
    red = "\x1b[31m\r\x9b"
    data = write(tmp_path / "a.jsonl", [{"text": f"a{red}b", red + "x": 1}])
    assert run(llama, data, tmp_path / "out", "--dry-run") == 0
    assert run(llama, write(data, [{f"a{red}": 1}]), tmp_path / "out", "--dry-run") == 1
    output = "".join(capsys.readouterr())
    assert output.count(r"\x1b[31m\r\x9b") == 3 and not set(output) & set("\x1b\r\x9b")


@pytest.mark.parametrize("out", ["run", "."])
def test_a_run_inside_its_data_resumes(llama, tmp_path, capsys, out):
    (data := tmp_path / "data").mkdir()
    write(data / "a.jsonl", [{"text": f"wave {i}"} for i in range(9)])
    for steps in (1, 2):
        extra = f"--resume --steps {steps} --eval-size 1 --cache-dir {data}/cache"
        assert run(llama, data, data / out, extra) == 0
    assert "resumed   after step 1" in capsys.readouterr().out
    assert run(llama, data, tmp_path / "other", "--dry-run") == 0
    assert "9 samples to train on" in capsys.readouterr().out


def test_held_out_samples_in_the_training_data_are_warned_of(llama, tmp_path, capsys):
    records = [{"text": f"wave {i}"} for i in range(9)]
    data = write(tmp_path / "all.jsonl", records)
    held = write(tmp_path / "some.jsonl", [*records[:2], {"text": "wave x"}])
    flags = f"--model {llama} --data {data} --cache-dir {tmp_path}/cache --dry-run --eval-data"
    for file, count in (held, 2), (data, 9):
        assert main([*flags.split(), str(file)]) == 0
        assert f"also holds {count} of the held-out samples" in capsys.readouterr().out


def test_columns_flag(llama, tmp_path, capsys):
    (data := tmp_path / "a.csv").write_text("id,type,Body Text\n0,text,Real sentence\n")
    flags = f"--model {llama} --data {data} --cache-dir {tmp_path} --dry-run".split()
    assert main(flags) == 1
    assert "found the columns id, type, Body Text" in capsys.readouterr().err
    assert main([*flags, "--columns", "text=Body Text"]) == 0
    assert "[[Real sentence</s>]]" in capsys.readouterr().out
    for bad in (["body=text"], ["text"], ["text=a", "text=b"]):
        with pytest.raises(SystemExit, match="2"):
            main([*flags, "--columns", *bad])


def test_a_mistral_folder_loads_with_mistral_common_installed(tmp_path):
    common = pytest.importorskip("mistral_common")
    tiny.make_model(tmp_path, "mistral")
    shutil.copy(
        next(Path(common.__file__).parent.glob("data/tekken*.json")), tmp_path / "tekken.json"
    )
    assert type(AutoTokenizer.from_pretrained(tmp_path)).__name__ == "MistralCommonBackend"
    data = write(tmp_path / "a.jsonl", [CHATS["one turn"]])
    assert run(tmp_path, data, tmp_path / "out", "--dry-run") == 0
