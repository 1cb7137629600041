import csv
import gzip
import io
import json
import lzma
import tracemalloc

import datasets
import pandas
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardq.data.read import files, json_files, readers, sources
from shardq.data.records import shapes
from shardq.data.records.messages import Message
from shardq.data.records.shapes import Chat
from shardq.data.remarks import Remarks, blame

PAIRS = [("Où est-ce, ici?", 'Là; "tout" près\nd\'ici'), ("2 + 2", "4")]
RECORDS = [{"prompt": prompt, "completion": completion} for prompt, completion in PAIRS]
JSONL = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
BODY = '"Où est-ce, ici?"{0}"Là; ""tout"" près\nd\'ici"\n2 + 2{0}4\n'
CSV = "prompt,completion\n" + BODY.format(",")


def chat(prompt, answer):
    return Chat([Message("user", prompt), Message("assistant", answer, learned=True)])


def turns(prompt, answer):
    return [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]


def parse(record, **columns):
    return shapes.parse(record, columns, {})


def load(path, content=None, remarks=None, **columns):
    if content is not None:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    remarks, parsed = remarks or Remarks(), []
    for place, record, _ in readers.read(sources.resolve(str(path), remarks), columns, remarks):
        with blame(place):
            parsed.append(parse(record, **columns))
    return parsed


SAVED_FORMS = {
    "clean.jsonl": JSONL,
    "bom.jsonl": JSONL.encode("utf-8-sig"),
    "utf16.jsonl": JSONL.encode("utf-16"),
    "utf16be.jsonl": JSONL.encode("utf-16-be"),
    "crlf-blank.jsonl": "\r\n" + JSONL.replace("\n", "\r\n \r\n"),
    "case.JSONL": JSONL.replace("prompt", "Prompt").replace("completion", " COMPLETION"),
    "zipped.jsonl.gz": gzip.compress(JSONL.encode()),
    "lines.json": JSONL,
    "array.json": json.dumps(RECORDS, indent=2),
    "array.jsonl": json.dumps(RECORDS),
    "commas.jsonl": JSONL.replace("\n", ",\n"),
    "last-comma.json": "[\n" + JSONL.replace("\n", ",\n") + "]",
    "run-together.jsonl": JSONL.replace("\n", ""),
    "indented.jsonl": "\n".join(json.dumps(record, indent=1) for record in RECORDS),
    "joined-boms.jsonl": "".join(f"\ufeff{json.dumps(r, indent=1)}\n" for r in RECORDS),
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS}),
    "wrapped-indented.json": json.dumps({"data": RECORDS}, indent=2),
    "zipped.csv.xz": lzma.compress(CSV.encode()),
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
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(RECORDS), tmp_path / "a.parquet")
    assert load(tmp_path / "a.parquet") == [chat(*pair) for pair in PAIRS]


def test_plain_text_is_a_sample_a_line(tmp_path):
    assert load(tmp_path / "a.txt", "one\r\n\r\ntwo".encode("utf-16")) == ["one", "two"]


@pytest.mark.parametrize(
    "record",
    [
        {"messages": turns("a\n\nb", "c")},
        {"messages": json.dumps(turns("a\n\nb", "c"))},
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
    assert parse(record) == chat("a\n\nb", "c")


@pytest.mark.parametrize(
    "others",
    [{"prompt": None, "completion": None}, {"prompt": "", "completion": ""}, {"prompt": "p"}],
)
def test_text_beside_other_columns_is_text(others):
    assert parse({**others, "text": "t"}) == "t"


def test_answers_inside_a_prompt_are_not_learned():
    record = {"prompt": turns("a", "b") + turns("c", "d")[:1], "completion": "d"}
    assert [message.learned for message in parse(record).messages] == [False, False, False, True]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", JSONL + '\n{"text": "x"\n' + JSONL, "line 4: .* not valid JSON"),
        ("a.json", json.dumps(RECORDS, indent=1)[:-1], "line 9: .* cut short"),
        ("a.jsonl", "[" * 100_000, "line 1"),
        ("a.csv", CSV + "a,b,c\n", "line 5: 3 cells"),
        ("a.csv", CSV + 'a,"b\nc,d\n', "line 5: broken quoting"),
        ("a.csv", "q,a\n1,2\n", "header .* found the columns q, a; .* --columns"),
        ("a.csv", "text,Text\n1,2\n", "two columns"),
        ("a.csv", CSV.encode("cp1252"), "save the file as UTF-8"),
        ("a.jsonl", JSONL.encode("utf-16")[:-1], "damaged"),
        ("a.parquet", "not parquet", "not a readable Parquet"),
        ("a.xlsx", "", "unknown file type"),
        ("a.csv", "id,type,content\n0,text,Real sentence\n", "columns id, type, content;"),
        ("a.csv", "id,type,content\n\n0,text,Real sentence\n", "columns id, type, content;"),
        ("a.csv", "id,from,to\n0,question,answer\n1,a,b\n", "columns id, from, to;"),
        ("a.csv", "kind,2024\ntext,17\n", "columns kind, 2024;"),
        ("a.csv", ",kind\n0,text\n", "found the columns , kind;"),
        ("a.csv", "Notes\nid;body\n0;call, text, or write\n1;a\n", "columns id, body;"),
        ("a.csv", 'id,body\n0,"one\ntext\ntwo"\n', "columns id, body;"),
        ("a.csv", "messages\n" + "[" * 100_000, "line 2: messages must be a list"),
        ("a.jsonl", JSONL + '{"text": %s}' % ("[" * 5000 + "]" * 5000), "line 3: .* nested"),
        ("a.jsonl", JSONL + '{"text": %s}' % ("9" * 5000), "line 3: .*digits"),
        ("a.json", json.dumps(RECORDS, indent=1, ensure_ascii=False).encode("cp1252"), "as UTF-8"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode(), mtime=0)[:-9], "damaged or cut short"),
        ("a.jsonl", '{"messages": [{"role": "user", "text": "a"}]}', "if 'text' holds its text"),
        ("a.jsonl", '{"messages": [{"role": "gpt", "value": "a", "loss": "off"}]}', "use 0 or 1"),
        ("a.jsonl", '{"prompt": "a", "completion": "b", "history": [["c"]]}', "pairs"),
        ("a.jsonl", '{"messages": [{"role": "narrator", "content": ""}]}', "role 'narrator'"),
        ("a.jsonl", '{"text": ["a"]}', "text must be text"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_files_name_the_cause(tmp_path, name, content, message):
    with pytest.raises(ValueError, match=message):
        load(tmp_path / name, content)


@pytest.mark.parametrize("length", [files.MAX_RECORD_CHARS + 1, 10 * files.MAX_RECORD_CHARS])
@pytest.mark.parametrize(
    ("name", "form"), [("a.jsonl", '\n{"text": "%s"}'), ("a.csv", 'text\n"%s"'), ("a.txt", "a\n%s")]
)
def test_huge_record_is_refused(tmp_path, name, form, length):
    with pytest.raises(ValueError, match="line 2: the record is longer than 4,000,000"):
        load(tmp_path / name, form % ("x" * length))


ENDLESS = {
    "a string": ('{"text": "', "x"),
    "escapes": ('[{"text": "', r"\u4e2d"),
    "a key": ('{"', "x"),
    "messages": ('{"messages": [', '{"role": "user", "content": "a"},'),
    "numbers": ('{"text": "a", "ids": [', "1,"),
    "a wrapped record": ('{"data": [{"messages": [', '{"role": "user", "content": ""},\n'),
}


@pytest.mark.parametrize("name", ENDLESS)
def test_a_huge_json_record_is_refused_before_it_is_read(monkeypatch, name):
    monkeypatch.setattr(files, "MAX_RECORD_CHARS", 5000)
    opening, filling = ENDLESS[name]
    stream = io.StringIO(opening + filling * 100_000)
    with pytest.raises(ValueError, match="a, line 1: the record is longer than 5,000"):
        list(json_files.read("a", stream, {}, Remarks()))
    assert stream.tell() < 25 * 5000


@pytest.mark.parametrize("orient", ["columns", "index", "split", "table", "records"])
def test_the_limit_is_on_each_record_of_a_wrapper(tmp_path, monkeypatch, orient):
    monkeypatch.setattr(files, "MAX_RECORD_CHARS", 100)
    frame = pandas.DataFrame({"text": ["中" * 90] * 200})
    assert load(tmp_path / "a.json", frame.to_json(orient=orient)) == ["中" * 90] * 200


def test_json_array_is_streamed(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_RECORD_CHARS", 5000)
    items = [{"text": f"{i}" * 100} for i in range(10_000)]
    (path := tmp_path / "a.json").write_text(json.dumps(items, indent=0))
    load(tmp_path / "imports.json", json.dumps(RECORDS, indent=0))
    tracemalloc.start()
    found = readers.read([files.File(str(path), path)], {}, Remarks())
    for index, (place, record, _) in enumerate(found):
        assert (place, record) == (f"{path}, line {2 + 3 * index}", items[index])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert index == len(items) - 1
    assert peak < path.stat().st_size / 10


def test_single_column_keeps_bare_commas(tmp_path):
    assert load(tmp_path / "a.csv", 'Text\none, two\n"a; b"\n') == ["one, two", "a; b"]


def saved(frame, path):
    datasets.Dataset.from_pandas(frame).save_to_disk(path)


WRITERS = {
    "a.csv": pandas.DataFrame.to_csv,
    "a.tsv": lambda frame, path: frame.to_csv(path, sep="\t", index=False),
    "semicolons.csv": lambda frame, path: frame.to_csv(path, sep=";", encoding="utf-16"),
    "a.jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "default.json": pandas.DataFrame.to_json,
    **{
        f"{orient}.json": lambda frame, path, orient=orient: frame.to_json(
            path, orient=orient, indent=1
        )
        for orient in ("columns", "records", "index", "split", "table")
    },
    "nan.json": lambda frame, path: path.write_text(json.dumps(frame.to_dict("records"), indent=1)),
    "a.parquet": pandas.DataFrame.to_parquet,
    "datasets.csv": lambda frame, path: datasets.Dataset.from_pandas(frame).to_csv(path),
    "saved": saved,
}
AWKWARD = ["007", "None", "2024-01-05", "NaN", "1.50", "true", '"Stop," she said', "[1]", "a\n\tb"]


@pytest.mark.parametrize("name", WRITERS)
def test_the_same_records_in_any_container(tmp_path, name):
    expected = [chat("Q", answer) for answer in AWKWARD]
    frames = {
        "alpaca": {"instruction": "Q", "input": float("nan"), "output": [*AWKWARD, None]},
        "chats": {"messages": [*(turns("Q", answer) for answer in AWKWARD), None]},
        "listed": {
            "prompt": [turns("Q", "")[:1]] * (len(AWKWARD) + 1),
            "completion": [*(turns("", answer)[1:] for answer in AWKWARD), None],
        },
    }
    for kind, columns in frames.items():
        path = tmp_path / f"{kind}-{name}"
        WRITERS[name](pandas.DataFrame(columns).assign(id=1), path)
        assert load(path) == [*expected, None], kind


TEXTS = st.text(st.sampled_from('ab "\n,;|\\é{['), min_size=1).map(str.strip).filter(bool)


@given(st.lists(st.tuples(TEXTS, TEXTS), min_size=1, max_size=4), st.sampled_from([*WRITERS][:10]))
def test_any_text_survives_pandas(tmp_path, pairs, name):
    WRITERS[name](pandas.DataFrame(pairs, columns=["prompt", "completion"]), tmp_path / name)
    assert load(tmp_path / name) == [chat(*pair) for pair in pairs]


def test_arrow_adds_no_nulls_to_arguments(tmp_path):
    calls = [{"name": "f", "arguments": arguments} for arguments in ({"a": 1}, {"b": "x"})]
    lines = [{"prompt": "Q", "completion": [{"role": "gpt", "tool_calls": [c]}]} for c in calls]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(lines), tmp_path / "a.parquet")
    assert load(tmp_path / "a.parquet") == list(map(parse, lines))


@pytest.mark.parametrize(
    "pairs",
    [
        [("a", '"Start'), ("b", "c"), ("d", 'a nail of 5"'), ("e", "f")],
        [('"Start', "a"), ("b", 'a nail of 5"')],
        [('"Start', 'a nail of 5"'), ("b", '"Stop," she said'), ("c", '"never closed')],
    ],
)
def test_unquoted_tsv_keeps_every_line(tmp_path, pairs):
    content, remarks = "\n".join(map("\t".join, [("prompt", "completion"), *pairs])), Remarks()
    assert load(tmp_path / "a.tsv", content, remarks) == [chat(*pair) for pair in pairs]
    assert "read as text" in remarks.lines()[0] and "line 2" in remarks.lines()[0]


@pytest.mark.parametrize("quoting", [csv.QUOTE_ALL, csv.QUOTE_MINIMAL])
def test_a_file_that_quotes_its_cells_keeps_tabs_in_them(tmp_path, quoting):
    pairs = [("a", "two\nlines"), ("b", "A table:\nport\ttide")]
    frame = pandas.DataFrame(pairs, columns=["prompt", "completion"])
    frame.to_csv(tmp_path / "a.tsv", sep="\t", index=False, quoting=quoting)
    assert load(tmp_path / "a.tsv") == [chat(*pair) for pair in pairs]


def test_single_column_keeps_quotes_that_open_no_cell(tmp_path):
    lines = ['"Stop," she said', '"Go', "on"]
    assert load(tmp_path / "a.csv", "\n".join(["text", *lines])) == lines


def test_titles_and_trimmed_cells_are_counted(tmp_path):
    remarks = Remarks()
    assert load(tmp_path / "a.csv", 'Notes, 2024\nid,text\n1," a, b"\n2, c\n', remarks) == [
        " a, b",
        "c",
    ]
    assert [line.replace(f"{tmp_path}/", "") for line in remarks.lines()] == [
        "1 line above a table's header, skipped (first: a.csv, line 1)",
        "1 line with spaces around an unquoted cell, trimmed (first: a.csv, line 4)",
    ]


def test_columns_map_the_users_own_names(tmp_path):
    table = "id,type,Content\n0,text,Real sentence\n"
    assert load(tmp_path / "a.csv", table, text="content") == ["Real sentence"]
    line = json.dumps({"messages": turns("x", "y"), "prompt": "z", "q": "a", "a": "b"})
    assert load(tmp_path / "a.jsonl", line, prompt="q", completion="a") == [chat("a", "b")]
    swapped = {"prompt": "completion", "completion": "prompt"}
    assert parse({"prompt": "a", "completion": "b"}, **swapped) == chat("b", "a")


def test_a_folder_is_its_files(tmp_path):
    (tmp_path / "more").mkdir()
    for name, answer in [
        ("train", "007"),
        ("extra", "2024-01-05"),
        ("test", "held"),
        (".old", "x"),
    ]:
        (tmp_path / f"{name}.jsonl").write_text(json.dumps({"prompt": "Q", "completion": answer}))
    (tmp_path / "more/b.csv").write_text("prompt,completion\nQ,None\n")
    (tmp_path / "README.txt").write_text("About this data")
    remarks = Remarks()
    assert load(tmp_path, None, remarks) == [chat("Q", a) for a in ("2024-01-05", "007", "None")]
    assert [line.replace(f"{tmp_path}/", "") for line in remarks.lines()] == [
        "1 file skipped: not data, or of an unknown type (first: README.txt)",
        "1 file skipped: named as a split for testing (first: test.jsonl)",
    ]
    (tmp_path / "more/c.jsonl").write_text(JSONL + "{oops\n")
    with pytest.raises(ValueError, match=r"more/c\.jsonl, line 3: .* not valid JSON"):
        load(tmp_path)


def test_saved_splits(tmp_path):
    splits = {name: datasets.Dataset.from_dict({"text": [name]}) for name in ("train", "test")}
    datasets.DatasetDict(splits).save_to_disk(tmp_path)
    assert (load(tmp_path), load(tmp_path / "test")) == (["train"], ["test"])


CARD = """---
configs:
- {config_name: en, default: true, data_files: [{split: train, path: en.csv}]}
- {config_name: nb, data_files: [{split: train, path: en.csv}, {split: test, path: nb.csv}]}
---
"""


def test_hub_names(tmp_path, monkeypatch):
    """`datasets` looks for a repository on the disk before it asks the hub."""
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.chdir(tmp_path)
    for name in ("tables", "arrow"):
        (tmp_path / "owner" / name).mkdir(parents=True)
    for name, text in [("README.md", CARD), ("en.csv", "text\n007\n"), ("nb.csv", "text\nNone\n")]:
        (tmp_path / "owner/tables" / name).write_text(text)
    assert (load("owner/tables:train"), load("owner/tables:nb:test")) == (["007"], ["None"])

    def identity(source):
        return [sources.content(part) for part in sources.resolve(source, Remarks())]

    pandas.DataFrame(RECORDS).to_parquet("owner/arrow/train.parquet")
    assert load("owner/arrow:train") == [chat(*pair) for pair in PAIRS]
    assert load("owner/arrow:train[1:]") == [chat(*PAIRS[1])]
    before = identity("owner/arrow:train")
    pandas.DataFrame(RECORDS[::-1]).to_parquet("owner/arrow/train.parquet")
    assert identity("owner/arrow:train") != before
    with pytest.raises(ValueError, match="owner/arrow:dev is not a file, and cannot be loaded"):
        load("owner/arrow:dev")


@pytest.mark.parametrize(
    ("fields", "prompt"),
    [
        ({"input": 0}, "Q\n\n0"),
        ({"input": False}, "Q\n\nfalse"),
        ({"input": "a", "context": "b"}, "Q\n\na\n\nb"),
        ({"input": float("nan"), "history": [], "system": None}, "Q"),
    ],
)
def test_alpaca_inputs(fields, prompt):
    assert parse({"instruction": "Q", "output": "A", **fields}) == chat(prompt, "A")


@pytest.mark.parametrize("history", [[["a", "b"]], '[["a", "b"]]', turns("a", "b")])
def test_alpaca_history(history):
    found = parse({"instruction": "Q", "output": "A", "history": history, "system": "S"})
    assert found.messages == [
        Message("system", "S"),
        *chat("a", "b").messages,
        *chat("Q", "A").messages,
    ]


@pytest.mark.parametrize(
    "switch",
    [
        {"weight": 0},
        {"weight": "0"},
        {"Weight": 0.0},
        {"loss": False},
        {"loss": "False"},
        {"train": 0},
    ],
)
def test_answers_can_be_switched_off(switch):
    question, answer = turns("Q", "A")
    found = parse(
        {"messages": [question, {**answer, **switch}, question, {**answer, "loss": True}]}
    )
    assert [message.learned for message in found.messages] == [False, False, False, True]


def test_json_in_an_answer_stays_text():
    for answer in (json.dumps(turns("a", "b")), '[{"name": "a", "role": "chef"}]', "[]", "[a"):
        assert parse({"prompt": "Q", "completion": answer}) == chat("Q", answer)


IMAGE = {"type": "image_url", "image_url": {"url": "a.png"}}


@pytest.mark.parametrize(
    "record",
    [
        {"messages": turns("Q", "A"), "images": ["a.png"]},
        {"text": "A caption", "image": {"bytes": b"a"}},
        {"messages": turns([IMAGE], "A")},
        {"messages": turns([{"type": "image", "text": ""}], "A")},
        {"messages": [{"role": "user", "content": "Q", "images": ["a.png"]}]},
        {"prompt": json.dumps(turns([IMAGE], "")[:1]), "completion": "A"},
    ],
)
def test_images_are_refused(record):
    with pytest.raises(ValueError, match="images, audio and video cannot be trained on"):
        parse(record)


JOINED = '{"role": "user", "content": "Lost", "role": "assistant", "content": "A"}'
TWICE = "1 record with a key given twice, of which the last counts: role, content"


@pytest.mark.parametrize(
    ("name", "content", "remark"),
    [
        ("a.jsonl", f'{{"text": "a"}}\n{{"messages": [{JOINED}]}}\n{{"text": "b"}}', TWICE),
        ("a.json", f'[\n{{"messages": [\n{JOINED}]}},\n{{"text": "b"}}]', TWICE),
        ("a.csv", "text\nText\nb\n", "1 line like the table's header, skipped"),
        ("a.txt", "a\r\n    return b\r\n \r\n", "1 line with spaces around the text, trimmed"),
    ],
)
def test_what_reading_drops_is_counted(tmp_path, name, content, remark):
    load(tmp_path / name, content, remarks := Remarks())
    assert remarks.lines() == [f"{remark} (first: {tmp_path / name}, line 2)"]


def test_an_empty_list_is_an_absent_field():
    assert parse({"messages": [], "prompt": "Q", "completion": "A", "input": []}) == chat("Q", "A")
    assert parse({"messages": []}) is None
