import csv
import gzip
import json
import sys
import tracemalloc
from types import SimpleNamespace

import pyarrow
import pyarrow.parquet
import pytest

from shardq.data import readers, records
from shardq.data.records import Chat

PAIRS = [("Où est-ce, ici?", 'Là; "tout" près\nd\'ici'), ("2 + 2", "4")]
ROWS = [{"prompt": prompt, "completion": completion} for prompt, completion in PAIRS]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
BODY = '"Où est-ce, ici?"{0}"Là; ""tout"" près\nd\'ici"\n2 + 2{0}4\n'
CSV = "prompt,completion\n" + BODY.format(",")


def chat(prompt, answer):
    return Chat(
        [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}], [1]
    )


def load(path, content=None):
    if content is not None:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return [records.parse(record) for _, record in readers.read(str(path))]


SAVED_FORMS = {
    "clean.jsonl": JSONL,
    "bom.jsonl": JSONL.encode("utf-8-sig"),
    "utf16.jsonl": JSONL.encode("utf-16"),
    "utf16be.jsonl": JSONL.encode("utf-16-be"),
    "crlf-blank.jsonl": "\r\n" + JSONL.replace("\n", "\r\n \r\n"),
    "case.JSONL": JSONL.replace("prompt", "Prompt").replace("completion", " COMPLETION"),
    "zipped.jsonl.gz": gzip.compress(JSONL.encode()),
    "lines.json": JSONL,
    "array.json": json.dumps(ROWS, indent=2),
    "array.jsonl": json.dumps(ROWS),
    "clean.csv": CSV,
    "excel.csv": ("sep=;\nPrompt;Completion;;\n" + BODY.format(";")).encode("utf-8-sig"),
    "crlf.csv": CSV.replace("\n", "\r\n").encode("utf-16"),
    "title.csv": "My prompts, 2nd try\n\n" + CSV + ",\n\n",
    "titled-text.csv": "Text\n" + CSV,
    "titled-text-padded.csv": "Text;\nsecond try;\n\nprompt;completion\n" + BODY.format(";"),
    "joined.csv": CSV + "prompt,completion\n",
    "tabs.tsv": "prompt\tcompletion\n" + BODY.format("\t"),
}


@pytest.mark.parametrize("name", SAVED_FORMS)
def test_files_as_people_save_them(tmp_path, name):
    assert load(tmp_path / name, SAVED_FORMS[name]) == [chat(*pair) for pair in PAIRS]


@pytest.mark.parametrize("delimiter", ",;\t|")
def test_quoted_cells_are_kept_whole(tmp_path, delimiter):
    pairs = [(' say "a", "b"\n', "    x = 1\n    return x"), ('"', "\ty \n\n")]
    with open(tmp_path / "a.csv", "w", newline="") as file:
        writer = csv.writer(file, delimiter=delimiter, quoting=csv.QUOTE_ALL)
        writer.writerows([("prompt", "completion"), *pairs, (" ", " ")])
        file.write(f' 5" nail {delimiter}  " a "\n" b "{delimiter} c \n')
    pairs += [('5" nail', " a "), (" b ", "c")]
    lines = "\n".join(json.dumps({"prompt": p, "completion": c}) for p, c in pairs)
    assert load(tmp_path / "a.csv") == load(tmp_path / "a.jsonl", lines)
    assert load(tmp_path / "a.csv") == [chat(*pair) for pair in pairs]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("Text\nid,text\n1,one\n", ["one"]),
        ("text\none\ncall, text, or write\ntwo\n", ["one", "call, text, or write", "two"]),
        ('text\n"a\nprompt,completion\nb,c"\n', ["a\nprompt,completion\nb,c"]),
    ],
)
def test_text_as_title_or_as_header(tmp_path, content, expected):
    assert load(tmp_path / "a.csv", content) == expected


def test_parquet(tmp_path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), tmp_path / "a.parquet")
    assert load(tmp_path / "a.parquet") == [chat(*pair) for pair in PAIRS]


def test_plain_text_is_a_sample_a_line(tmp_path):
    assert load(tmp_path / "a.txt", "one\r\n\r\ntwo".encode("utf-16")) == ["one", "two"]


def test_data_set(tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    (folder := tmp_path / "set").mkdir()
    (folder / "train.jsonl").write_text(JSONL)
    assert load(folder) == [chat(*pair) for pair in PAIRS]
    before = readers.identity(str(folder))
    (folder / "train.jsonl").write_text(JSONL * 2)
    assert readers.identity(str(folder)) != before


@pytest.mark.parametrize(
    "record",
    [
        {"messages": chat("a\n\nb", "c").messages},
        {"messages": json.dumps(chat("a\n\nb", "c").messages)},
        {"conversations": [{"from": "human", "value": "a\n\nb"}, {"from": "gpt", "value": "c"}]},
        {"instruction": "a", "input": "b", "output": "c", "text": "rendered elsewhere"},
        {"instruction": "a\n\nb", "input": "", "output": "c", "messages": None},
        {
            "prompt": [{"role": "user", "content": [{"type": "text", "text": "a\n\nb"}]}],
            "completion": [{"role": "Assistant", "content": "c"}],
        },
    ],
)
def test_record_shapes(record):
    assert records.parse(record) == chat("a\n\nb", "c")


@pytest.mark.parametrize(
    "others",
    [{"prompt": None, "completion": None}, {"prompt": "", "completion": ""}, {"prompt": "p"}],
)
def test_text_beside_other_columns_is_text(others):
    assert records.parse({**others, "text": "t"}) == "t"


def test_answers_inside_a_prompt_are_not_learned():
    record = {"prompt": chat("a", "b").messages + chat("c", "d").messages[:1], "completion": "d"}
    assert records.parse(record).answers == [3]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", JSONL + '\n{"text": "x"\n' + JSONL, "line 4: .* not valid JSON"),
        ("a.json", json.dumps(ROWS, indent=1)[:-1], "line 10: .* cut short"),
        ("a.jsonl", "[" * 100_000, "line 1"),
        ("a.csv", CSV + "a,b,c\n", "line 5: 3 cells"),
        ("a.csv", CSV + 'a,"b\nc,d\n', "line 5: broken quoting"),
        ("a.csv", "q,a\n1,2\n", "header .* starts with 'q,a'"),
        ("a.csv", "text,Text\n1,2\n", "two columns"),
        ("a.csv", CSV.encode("cp1252"), "save the file as UTF-8"),
        ("a.jsonl", JSONL.encode("utf-16")[:-1], "damaged"),
        ("a.parquet", "not parquet", "not a readable Parquet"),
        ("a.xlsx", "", "unknown file type"),
        ("a.jsonl", '{"prompt": "a", "completion": null}', r"found prompt, completion \(null\)"),
        ("a.jsonl", '{"messages": [{"role": "narrator", "content": ""}]}', "role 'narrator'"),
        ("a.jsonl", '{"text": ["a"]}', "text must be text"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_files_name_the_cause(tmp_path, name, content, message):
    with pytest.raises(ValueError, match=message):
        load(tmp_path / name, content)


@pytest.mark.parametrize("length", [readers.MAX_RECORD_CHARS + 1, 10 * readers.MAX_RECORD_CHARS])
@pytest.mark.parametrize(
    ("name", "form"), [("a.jsonl", '\n{"text": "%s"}'), ("a.csv", 'text\n"%s"'), ("a.txt", "a\n%s")]
)
def test_huge_record_is_refused(tmp_path, name, form, length):
    with pytest.raises(ValueError, match="line 2: the record is longer than 4,000,000"):
        load(tmp_path / name, form % ("x" * length))


def test_json_array_is_streamed(tmp_path, monkeypatch):
    monkeypatch.setattr(readers, "MAX_RECORD_CHARS", 5000)
    rows = [{"text": f"{i}" * 100} for i in range(10_000)]
    (path := tmp_path / "a.json").write_text(json.dumps(rows, indent=0))
    tracemalloc.start()
    for index, (place, record) in enumerate(readers.read(str(path))):
        assert (place, record) == (f"{path}, line {2 + 3 * index}", rows[index])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert index == len(rows) - 1
    assert peak < path.stat().st_size / 10


def test_single_column_keeps_bare_commas(tmp_path):
    assert load(tmp_path / "a.csv", 'Text\none, two\n"a; b"\n') == ["one, two", "a; b"]


@pytest.mark.parametrize(
    ("source", "asked"),
    [("a/b", "a/b train"), ("a/b:test", "a/b test"), ("a/b.v2:en:test", "a/b.v2 en test")],
)
def test_hub_names(monkeypatch, source, asked):
    hub = SimpleNamespace(load_dataset=lambda *names, split: [" ".join([*names, split])])
    monkeypatch.setitem(sys.modules, "datasets", hub)
    assert list(readers.read(source)) == [(f"{source}, row 1", asked)]
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(ImportError, match="pip install datasets"):
        list(readers.read(source))
