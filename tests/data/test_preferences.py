"""Preferences and prompts, from files to tokens."""

import csv
import json
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardq.data import pairs, prompts
from shardq.data.tokenize.tokens import Encoder, add_tokens_
from shardq.finetune.report import samples
from shardq.finetune.settings import options
from shardq.finetune.setup import data
from tests.finetune import tiny


def turn(role, content):
    return {"role": role, "content": content}


ASKED, HIGH, LOW = turn("user", "Tide?"), turn("assistant", "High."), turn("assistant", "Low.")
EARLIER = [turn("user", "Hi"), turn("assistant", "Ahoy")]
PAIR = {"prompt": [ASKED], "chosen": [HIGH], "rejected": [LOW]}
OPENING = "<|start|>user\nTide?<|end|>\n<|start|>assistant\n"
CHAT = f"chosen:\n{OPENING}[[High.<|end|>]]\n\n\nrejected:\n{OPENING}[[Low.<|end|>]]\n"
TEXT = "chosen:\n<s>The tide is[[ high.</s>]]\n\nrejected:\n<s>The tide is[[ low.</s>]]"
LAYOUTS = {
    "explicit chat": (PAIR, CHAT),
    "implicit chat": ({"chosen": [ASKED, HIGH], "rejected": [ASKED, LOW]}, CHAT),
    "repeated prompt": (
        {"prompt": "Tide?", "chosen": [ASKED, HIGH], "rejected": [ASKED, LOW]},
        CHAT,
    ),
    "repeated messages": (PAIR | {"chosen": [ASKED, HIGH], "rejected": [ASKED, LOW]}, CHAT),
    "one side repeats": (PAIR | {"chosen": [ASKED, HIGH]}, CHAT),
    "text prompt": (PAIR | {"prompt": "Tide?"}, CHAT),
    "text answers": (PAIR | {"chosen": "High.", "rejected": "Low."}, CHAT),
    "alpaca": ({"instruction": "Tide?", "input": "", "chosen": "High.", "rejected": "Low."}, CHAT),
    "sharegpt": (
        {
            "conversations": [{"from": "human", "value": "Tide?"}],
            "chosen": {"from": "gpt", "value": "High."},
            "rejected": {"from": "gpt", "value": "Low."},
        },
        CHAT,
    ),
    "explicit text": ({"prompt": "The tide is", "chosen": " high.", "rejected": " low."}, TEXT),
    "implicit text": ({"chosen": "The tide is high.", "rejected": "The tide is low."}, TEXT),
}


def write(path, records):
    if path.suffix == ".csv":
        with path.open("w", newline="") as file:
            cells = [v if isinstance(v, str) else json.dumps(v) for v in records[0].values()]
            csv.writer(file, quoting=csv.QUOTE_ALL).writerows([records[0], cells])
    else:
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def prepare(path, records, tokenizer, flags="--dpo-beta 0.1"):
    where = f"--data {write(path, records)} --cache-dir {path.parent}/cache"
    parsed = options.parse(f"{where} --seq-len 64 {flags}".split())
    return parsed, data.prepare(parsed, tokenizer)


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(tmp_path, tokenizer, layout, suffix):
    record, expected = LAYOUTS[layout]
    _, found = prepare(tmp_path / f"a.{suffix}", [record], tokenizer)
    assert found.show(tokenizer) == expected
    remarks = [r for r in found.train.corpus.remarks if suffix != "csv" or "spelled out" not in r]
    assert len(remarks) == (layout == "explicit text") == ("no chat template" in "".join(remarks))


@pytest.mark.parametrize(
    "record",
    [
        {"system": "S", "chosen": [*EARLIER, ASKED, HIGH], "rejected": [*EARLIER, ASKED, LOW]},
        PAIR | {"prompt": [turn("system", "S"), *EARLIER, ASKED]},
        PAIR | {"system": "S", "history": [["Hi", "Ahoy"]]},
    ],
)
def test_earlier_answers_belong_to_the_prompt(tmp_path, tokenizer, record):
    _, found = prepare(tmp_path / "a.jsonl", [record], tokenizer, "--dpo-beta 1 --seq-len 99")
    before = (
        "<|start|>system\nS<|end|>\n<|start|>user\nHi<|end|>\n<|start|>assistant\nAhoy<|end|>\n"
    )
    assert found.show(tokenizer) == CHAT.replace(OPENING, before + OPENING)
    assert not found.train.corpus.remarks


def test_nothing_is_dropped_in_silence(tmp_path, tokenizer):
    long, other = "wind " * 70, turn("user", "Wind?")
    cases = {
        "with fields that are not used: score": PAIR | {"score": 3},
        "with fields that are not used: prompt": LAYOUTS["repeated prompt"][0] | {"prompt": "x"},
        "skipped: chosen and rejected are the same (": PAIR | {"rejected": [HIGH]},
        "holds no answer": PAIR | {"rejected": None},
        "starts past --seq-len": PAIR | {"prompt": long},
        "the same up to --seq-len": PAIR | {"chosen": long + "a", "rejected": long + "b"},
        "truncated": PAIR | {"chosen": long},
        "differ before the answer": {"chosen": [ASKED, HIGH], "rejected": [other, LOW]},
        "to no prompt": {"chosen": "High.", "rejected": "Low."},
    }
    for phrase, record in cases.items():
        corpus = prepare(tmp_path / "a.jsonl", [PAIR, record], tokenizer)[1].train.corpus
        (remark,) = corpus.remarks
        assert phrase in remark and "line 2" in remark
        assert len(corpus) == (2 if "skipped" in remark else 4)


def test_data_and_flag_must_agree(tmp_path, tokenizer):
    path, chat = tmp_path / "a.jsonl", {"messages": [ASKED, HIGH]}
    with pytest.raises(ValueError, match=r"line 1: .*pass --dpo-beta 0\.1"):
        prepare(path, [PAIR], tokenizer, "")
    with pytest.raises(ValueError, match=r"line 2: --dpo-beta needs .* found messages; leave out"):
        prepare(path, [PAIR, chat], tokenizer)
    supervised = prepare(path, [chat], tokenizer, "")[1]
    for record, flags in ((PAIR | chat, ""), (PAIR, "--columns completion=chosen")):
        assert prepare(path, [record], tokenizer, flags)[1].fingerprint == supervised.fingerprint
    renamed = {"q": "Tide?", "good": "High.", "bad": "Low."}
    flags = "--dpo-beta 1 --columns question=q chosen=good rejected=bad"
    assert prepare(path, [renamed], tokenizer, flags)[1].show(tokenizer) == CHAT


def test_pairs_stay_whole_when_packed_and_held_out(tmp_path, tokenizer):
    records = [
        {"prompt": f"{n}", "chosen": " a" * (n % 9 + 1), "rejected": " b"} for n in range(40)
    ]
    parsed, packed = prepare(tmp_path / "a.jsonl", records, tokenizer, "--dpo-beta 1 --eval-size 5")
    unpacked = packed.unpacked(parsed)
    assert len(packed.train) < len(unpacked.train) == 35
    assert unpacked.fingerprint == packed.fingerprint
    assert packed.describe(tokenizer, 64)[0].startswith("35 pairs to train on, 5 held out")
    for found in (packed, unpacked):
        texts = [
            tokenizer.decode(ids, skip_special_tokens=True)
            for part in (found.train, found.held_out)
            for index in range(len(part))
            for ids, _ in part[index]
        ]
        assert sorted(zip(texts[::2], texts[1::2], strict=True)) == sorted(
            (r["prompt"] + r["chosen"], r["prompt"] + r["rejected"]) for r in records
        )


@given(st.lists(st.tuples(st.integers(2, 20), st.integers(2, 20)), min_size=1, max_size=30))
def test_both_rows_fit_and_each_sample_is_found_again(lengths):
    owners = pairs.best_fit(np.array(lengths), 20)
    sequences = [
        [(np.zeros(n), None) for pair in np.array(lengths)[owners == s] for n in pair]
        for s in range(owners.max() + 1)
    ]
    rows, places = pairs.rows(sequences)
    assert len(rows) == 2 * len(sequences)
    assert all(0 < sum(len(ids) for ids, _ in row) <= 20 for row in rows)
    along = [sample for row in rows for sample in row]
    given = [sample for sequence in sequences for sample in sequence]
    assert all(along[place] is sample for place, sample in zip(places, given, strict=True))


def test_prompts_are_what_comes_before_an_answer(tmp_path, tokenizer):
    def read(path, as_chats=True):
        found = prompts.read(str(path), Encoder(tokenizer), {}, as_chats)
        return [tokenizer.decode(ids) for _, ids in found]

    records = [{"prompt": "Tide?"}, PAIR, {"messages": [ASKED]}, {"messages": [ASKED, HIGH]}]
    assert read(write(tmp_path / "a.jsonl", records)) == [OPENING] * 4
    assert read(write(tmp_path / "a.csv", records)) == [OPENING]
    (lines := tmp_path / "a.txt").write_text("Tide?\n")
    assert (read(lines), read(lines, as_chats=False)) == ([OPENING], ["<s>Tide?"])
    with pytest.raises(ValueError, match=r"line 1: expected a prompt.* found query"):
        read(write(tmp_path / "a.jsonl", [{"query": "Tide?"}]))

    parsed, found = prepare(tmp_path / "b.jsonl", [PAIR, PAIR | {"prompt": "Wind?"}], tokenizer)
    chosen = map(tokenizer.decode, samples.choose(parsed, found, tokenizer))
    assert sorted(chosen) == [OPENING, OPENING.replace("Tide", "Wind")]
    with pytest.raises(ValueError, match=r"line 1: the prompt has .* 4 positions"):
        samples.choose(replace(parsed, prompts=lines, context=4), found, tokenizer)


def test_added_tokens_reach_the_data(tmp_path):
    tokenizer = tiny.make_tokenizer(tiny.CHATML.replace("<|end|>", "<|done|>"))
    size = len(tokenizer)
    ids = add_tokens_(tokenizer, ["<ship>", "<|done|>", "</s>", "a", "<ship>"])
    assert ids == [size, size + 1, 1, tokenizer.convert_tokens_to_ids("a")]
    assert len(tokenizer) == size + 2
    record = {"prompt": "Say <|done|>", "completion": "A <ship>"}
    corpus = prepare(tmp_path / "a.jsonl", [record], tokenizer, "")[1].train.corpus
    tokens, targets = corpus[0]
    assert tokens[targets][-2:].tolist() == ids[:2] and corpus.stop_tokens == [size + 1]
    assert tokens.tolist().count(size + 1) == 2  # The user's text cannot end a turn.
    assert tokenizer.decode(ids[:2], skip_special_tokens=True) == "<ship>"
