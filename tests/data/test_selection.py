"""Which files and records are trained on, and how often."""

import errno
import json
import os
import resource
from collections import Counter
from pathlib import Path

import pytest

from shardq.data import cache
from shardq.finetune.settings.options import parse
from shardq.finetune.setup import data
from tests.finetune import tiny


@pytest.fixture(scope="module")
def tokenizer():
    return tiny.make_tokenizer()


@pytest.fixture
def prepare(tmp_path, tokenizer, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("d").mkdir()
    for name, count in {"a": 10, "b": 4, "eval": 2}.items():
        Path(f"d/{name}.txt").write_text("".join(f"{name} {i}\n" for i in range(count)))

    def prepare(flags):
        """The data, how often each text is trained on, and the summary."""
        options = parse(f"--cache-dir cache {flags}".split())
        found = data.prepare(options, tokenizer)
        samples = (ids for i in range(len(found.train)) for ids, _ in found.train[i])
        texts = Counter(tokenizer.decode(ids, skip_special_tokens=True) for ids in samples)
        return found, texts, "\n".join(found.describe(tokenizer, 64) + found.describe_mix(options))

    return prepare


def by_file(texts):
    return Counter(text.split()[0] for text in texts.elements())


@pytest.mark.parametrize(
    "flags",
    [
        "--data d --eval-data d/eval.txt",
        "--data d/a.txt d/b.txt d/eval.txt --eval-data ./d/eval.txt",
        "--data d --prompts d/eval.txt --eval-size 0",
    ],
)
def test_a_held_out_file_is_not_trained_on(prepare, flags):
    found, texts, summary = prepare(flags)
    assert by_file(texts) == {"a": 10, "b": 4} and not found.shared
    assert "1 file not trained on" in summary and "d/eval.txt" in summary


@pytest.mark.parametrize(
    ("names", "link", "target"),
    [
        ("d d/a.txt", None, None),
        ("d ./d", None, None),
        ("d", "d/latest.txt", "a.txt"),
        ("d", "d/here", "."),
        ("d e", "e", "d"),
    ],
)
def test_a_file_counts_once(prepare, names, link, target):
    if link:
        os.symlink(target, link)
    _, texts, summary = prepare(f"--data {names} --eval-size 0")
    assert len(texts) == 16 and set(texts.values()) == {1}
    assert " skipped: " in summary


def test_a_link_does_not_bring_back_a_split_for_testing(prepare):
    os.rename("d/a.txt", "d/train.txt")
    os.symlink("eval.txt", "d/latest.txt")
    assert by_file(prepare("--data d")[1]) == {"a": 10, "b": 4}


def test_weights_repeat_and_thin_what_is_left_after_holding_out(prepare, tokenizer):
    _, texts, summary = prepare("--data d d/b.txt --data-weights 0.5 2.5 --eval-data d/eval.txt")
    assert by_file(texts) == {"a": 5, "b": 10}
    assert sorted(texts.values()) == [1] * 5 + [2, 2, 3, 3]
    assert "d/b.txt x 2.5: 10 an epoch, 67% of the tokens with loss" in summary
    found, texts, _ = prepare("--data d/a.txt d/b.txt --data-weights 3 3 --eval-size 4")
    assert list(texts.values()) == [3] * 10 and len(found.held_out.order) == 4 and not found.shared


def test_pairs_are_mixed_and_held_out_whole(prepare):
    for name in "xyz":
        pairs = [{"prompt": f"{name} {i}", "chosen": " yes", "rejected": " no"} for i in range(3)]
        Path(f"{name}.json").write_text(json.dumps(pairs))
    flags = "--dpo-beta 1 --data x.json y.json --data-weights 2 1 --eval-data z.json d.json"
    Path("d.json").write_text(
        Path("x.json").read_text().replace("x 0", "d 0").replace("x 1", "d 1")
    )
    found, texts, _ = prepare(flags)
    assert by_file(texts) == {"x": 12, "y": 6} and found.shared == 1
    assert {name: part.count() for name, part in found.by_file.items()} == {
        "z.json": 3,
        "d.json": 3,
    }


def test_a_text_file_as_one_document(prepare):
    Path("book.txt").write_bytes("\ufeffOne.\r\n\r\n  Two.\r\n".encode())
    assert prepare("--data book.txt --txt document")[1] == {"One.\n\n  Two.": 1}
    assert prepare("--data book.txt")[1] == {"One.": 1, "Two.": 1}
    Path("long.txt").write_text("a" + " " * 4_000_000 + "b")
    with pytest.raises(ValueError, match=r"long\.txt: the record is longer than"):
        prepare("--data long.txt --txt document")


LABELLED = {
    "a.json": json.dumps(
        [{"prompt": "Q", "completion": a, "label": a == "good"} for a in ("good", "bad")], indent=0
    ),
    "a.csv": "Prompt;Completion;Label\nQ;good;TRUE\nQ;bad;FALSE\n",
    "numbers.csv": "instruction,output,kto_tag\nQ,good,1\nQ,bad,0\n",
}


@pytest.mark.parametrize("name", LABELLED)
def test_disliked_answers_are_learned_only_on_request(prepare, name):
    Path(name).write_text(LABELLED[name])
    with pytest.raises(ValueError, match=rf"{name}, line \d.*disliked.*--disliked skip"):
        prepare(f"--data {name}")
    _, texts, summary = prepare(f"--data {name} --disliked skip")
    assert [text.split()[-1] for text in texts] == ["good"]
    assert summary.count("record") == 1 and "1 record skipped: the label is false" in summary
    assert len(prepare(f"--data {name} --disliked learn")[1]) == 2


def test_a_texts_class_is_no_verdict(prepare):
    Path("a.csv").write_text("text,label\nDull.,0\nFine.,1\n")
    assert len(prepare("--data a.csv")[1]) == 2


@pytest.mark.parametrize("size", [0, 20, 400])
def test_a_full_cache_is_named(prepare, size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        with pytest.raises(OSError, match=r"cannot write the cache in cache.*--cache-dir"):
            prepare("--data d")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert len(prepare("--data d")[1]) == 16


def test_unreadable_data_is_not_blamed_on_the_cache(tmp_path):
    def fill(_):
        raise OSError(errno.EACCES, "Permission denied", "/data/a.jsonl")

    with pytest.raises(PermissionError, match=r"a\.jsonl"):
        cache.cached(tmp_path, "key", fill)
