import json
import os
import random
from collections import Counter
from itertools import islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from shardq.data import batches, corpus, workers
from shardq.data.tokenize import windows
from shardq.data.tokenize.tokens import PLAIN_TEMPLATE, Encoder, load_tokenizer
from shardq.finetune.run.source import count_steps
from shardq.finetune.settings import options
from shardq.finetune.settings.options import SAMPLE
from shardq.finetune.setup import data
from tests.data.templates import encode, runs
from tests.finetune import tiny

# The first answer repeats the question, and the last is a word of the template.
TURNS = [("user", "yes"), ("assistant", "yes"), ("user", "Who?"), ("assistant", "assistant ")]
MESSAGES = [{"role": role, "content": content} for role, content in TURNS]


def learned(tokenizer, messages=MESSAGES):
    ids, targets, _ = encode(Encoder(tokenizer), messages)
    assert ids.tolist() == tokenizer.apply_chat_template(messages)["input_ids"]
    return runs(tokenizer, ids, targets)


SPELLED = tiny.CHATML.replace("<|", "<|im_")  # Neither marker is a token of the tokenizer.
TEMPLATES = {
    "no markers": (tiny.CHATML, ["yes<|end|>", "assistant <|end|>"]),
    "markers": (
        "{% for m in messages %}<|start|>{% if m.role == 'assistant' %}{% generation %}"
        "{{ m.content }}<|end|>{% endgeneration %}{% else %}{{ m.content }}{% endif %}{% endfor %}",
        ["yes<|end|>", "assistant <|end|>"],
    ),
    "trims": (
        "{% for m in messages %}{% if m.role == 'user' %}<s>[INST] {{ m.content }} [/INST]"
        "{% else %}{{ m.content | trim }} </s>{% endif %}{% endfor %}",
        ["yes </s>", "assistant </s>"],
    ),
    "treats the last turn apart": (
        "{% for m in messages %}<|start|>{{ m.role }}\n{{ '<think></think>\n' if loop.last }}"
        "{{ m.content }}<|end|>\n{% endfor %}</s>",
        ["yes<|end|>", "assistant <|end|>"],
    ),
    "spelled end": (SPELLED, ["yes<|im_end|>", "assistant <|im_end|>"]),
    "spelled end, added start": (
        tiny.CHATML.replace("<|end|>", "\n### End"),
        ["yes\n### End", "assistant \n### End"],
    ),
    "spelled end, then EOS": (SPELLED + "</s>", ["yes<|im_end|>", "assistant <|im_end|>\n</s>"]),
    "spelled end, always prompts": (
        SPELLED + "<|im_start|>assistant\n",
        ["yes<|im_end|>", "assistant <|im_end|>"],
    ),
    "no end": (
        "{% for m in messages %}{{ m.role }}:\n{{ m.content | trim }}\n{% endfor %}",
        ["yes\n", "assistant\n"],
    ),
    "plain": (PLAIN_TEMPLATE, ["yes</s>", "assistant </s>"]),
}


@pytest.mark.parametrize("name", TEMPLATES)
def test_loss_is_on_answers_and_their_end_token(name):
    template, expected = TEMPLATES[name]
    assert learned(tiny.make_tokenizer(template)) == expected


@pytest.mark.hub
@pytest.mark.parametrize(
    ("model", "end"),
    [("HuggingFaceTB/SmolLM2-135M-Instruct", "<|im_end|>"), ("gpt2", "<|endoftext|>")],
)
def test_real_tokenizers(model, end):
    assert learned(load_tokenizer(model)) == [f"yes{end}", f"assistant {end}"]


@pytest.mark.hub
def test_chatml_on_a_tokenizer_without_its_tokens():
    tokenizer = load_tokenizer("gpt2")
    tokenizer.chat_template = SPELLED
    assert learned(tokenizer) == ["yes<|im_end|>", "assistant <|im_end|>"]


def tokenize(tmp_path, tokenizer, records, seq_len=32):
    (tmp_path / "a.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return corpus.tokenize(
        [str(tmp_path / "a.jsonl")], Encoder(tokenizer), seq_len, tmp_path / "cache"
    )


def test_cut_and_skipped_records_are_counted(tmp_path, tokenizer):
    long = "wind and water " * 30
    rows = [
        {"text": long},
        {"prompt": "a", "completion": long},
        {"prompt": long, "completion": "a"},
        {"prompt": "a", "completion": " "},
        {"text": ""},
    ]
    samples = tokenize(tmp_path, tokenizer, rows)
    assert [remark.replace(str(tmp_path), "") for remark in samples.remarks] == [
        "1 record longer than --seq-len, split into several samples (first: /a.jsonl, line 1)",
        "1 record truncated to --seq-len (first: /a.jsonl, line 2)",
        "1 record skipped: the answer starts past --seq-len (first: /a.jsonl, line 3)",
        "2 records skipped: no text, or no answer (first: /a.jsonl, line 4)",
    ]
    pieces = [samples[i] for i in range(len(samples) - 1)]
    assert tokenizer.decode(np.concatenate([ids[mask] for ids, mask in pieces])) == long + "</s>"
    assert samples.samples["length"].max() == 32


def adding(template):
    tokenizer = tiny.make_tokenizer()
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        template, special_tokens=[("<s>", 0), ("</s>", 1)]
    )
    return tokenizer


@pytest.mark.parametrize("template", ["<s> $A", "<s> $A </s>"])
def test_text_gets_one_bos_and_one_eos(template):
    tokenizer = adding(template)
    encoded = [
        Encoder(tokenizer).text(text, {})
        for text in ("hello", "<s>hello", "hello</s>", "<s>hello</s>")
    ]
    assert [tokenizer.decode(ids) for ids, _ in encoded] == ["<s>hello</s>"] * 4


@pytest.mark.parametrize("seq_len", [2, 3, 16])
@pytest.mark.parametrize("bos", [True, False])
def test_pieces_start_with_bos_and_lose_no_target(tmp_path, bos, seq_len):
    tokenizer, long = adding("<s> $A" if bos else "$A"), "wind and water " * 10
    samples = tokenize(tmp_path, tokenizer, [{"text": long}], seq_len)
    pieces = [samples[i] for i in range(len(samples))]
    assert len(pieces) > 1
    assert all((ids[0] == 0) == bos and len(ids) <= seq_len for ids, _ in pieces)
    targets = np.concatenate([ids[mask] for ids, mask in pieces])
    assert targets.tolist() == [*tokenizer(long)["input_ids"][1:], 1]


def test_missing_answer_beside_text_is_counted(tmp_path, tokenizer):
    rows = [
        {"text": "kept"},
        {"prompt": "p", "completion": None, "text": "p only"},
        {"Instruction": "p", "input": "", "Output": "", "text": "p only"},
    ]
    samples = tokenize(tmp_path, tokenizer, rows)
    assert len(samples) == 1
    assert samples.remarks == [
        f"2 records skipped: no text, or no answer (first: {tmp_path / 'a.jsonl'}, line 2)"
    ]


def prepare(tmp_path, tokenizer, *flags):
    (tmp_path / "train.txt").write_text("".join(f"train {i}\n" for i in range(40)))
    arguments = ["--data", tmp_path / "train.txt", "--cache-dir", tmp_path / "cache", *flags]
    parsed = options.parse(list(map(str, arguments)))
    return parsed, data.prepare(parsed, tokenizer)


def test_eval_data_is_held_out_whole_and_takes_nothing_from_training(tmp_path, tokenizer):
    (tmp_path / "b.txt").write_text("held 0\nheld 1\n")
    (tmp_path / "c.jsonl").write_text('{"text": "held 2"}\n{"text": ""}\n')
    _, prepared = prepare(
        tmp_path, tokenizer, "--eval-data", tmp_path / "b.txt", tmp_path / "c.jsonl"
    )
    for rows, word, count in (prepared.train, "train", 40), (prepared.held_out, "held", 3):
        texts = [tokenizer.decode(ids) for i in range(len(rows)) for ids, _ in rows[i]]
        assert sorted(texts) == sorted(f"<s>{word} {i}</s>" for i in range(count))
    summary = "\n".join(prepared.describe(tokenizer, 2048))
    assert "40 samples to train on, 3 held out" in summary
    assert "c.jsonl, line 2" in summary


# 2 of the 40 samples are held out, so an epoch is four steps of 8 rows and one of 6.
@pytest.mark.parametrize(
    ("flags", "steps", "rows"),
    [
        ("", 15, 114),
        ("--epochs 1", 5, 38),
        ("--epochs 1.5", 8, 62),
        ("--epochs 0.01", 1, 8),
        ("--epochs 2 --batch-size 64", 2, 76),
        ("--steps 7", 7, 54),
    ],
)
def test_epochs_set_the_step_count(tmp_path, tokenizer, flags, steps, rows):
    parsed, prepared = prepare(tmp_path, tokenizer, "--no-pack", *flags.split())
    assert count_steps(parsed, prepared) == steps
    taken = islice(batches.steps(prepared.train, parsed.batch_size, parsed.seed), steps)
    assert sum(map(len, taken)) == rows


def test_bad_record_gives_its_line_and_leaves_no_cache(tmp_path):
    strict = tiny.make_tokenizer(
        "{{ raise_exception('no system turns') if messages[0].role == 'system' }}" + tiny.CHATML
    )
    rows = [{"messages": MESSAGES}, {"system": "Be brief", "messages": MESSAGES}]
    with pytest.raises(ValueError, match=r"a\.jsonl, line 2: .*no system turns"):
        tokenize(tmp_path, strict, rows)
    with pytest.raises(ValueError, match="nothing to train on"):
        tokenize(tmp_path, strict, [])
    assert not any(path.is_dir() for path in (tmp_path / "cache").iterdir())


def test_cache_follows_data_tokenizer_and_length(tmp_path, tokenizer):
    rows = [{"messages": MESSAGES}]
    first = tokenize(tmp_path, tokenizer, rows)
    written = (first.folder / "tokens").stat().st_mtime_ns
    assert (tokenize(tmp_path, tokenizer, rows).folder / "tokens").stat().st_mtime_ns == written
    others = [
        tokenize(tmp_path, tokenizer, rows * 2),
        tokenize(tmp_path, tokenizer, rows, seq_len=24),
        tokenize(tmp_path, tiny.make_tokenizer(PLAIN_TEMPLATE), rows),
    ]
    assert len({samples.fingerprint for samples in (first, *others)}) == 4


@pytest.mark.parametrize("pack", [True, False])
def test_epochs_cover_the_training_samples_once(tmp_path, tokenizer, pack):
    samples = corpus.tokenize([str(SAMPLE)], Encoder(tokenizer), 200, tmp_path)
    held_out = batches.arrange(samples, range(7), 200, pack, seed=3)
    rows = batches.arrange(samples, range(7, 60), 200, pack, seed=3)
    assert sorted([*held_out.order, *rows.order]) == list(range(60))
    assert len(rows) < 20 if pack else len(rows) == 53
    assert max(batches.count_tokens([rows[i]]) for i in range(len(rows))) <= 200

    def run(count, seed=3, start=0):
        steps = islice(batches.steps(rows, 5, seed, start), count)
        return [ids.tobytes() for step in steps for row in step for ids, _ in row]

    epoch = -(-len(rows) // 5)
    first, second = run(epoch), run(epoch, start=epoch)
    assert Counter(first) == Counter(second) == Counter(samples[i][0].tobytes() for i in rows.order)
    assert first != second
    assert first != run(epoch, seed=4)
    assert run(epoch + 1) + run(epoch - 1, start=epoch + 1) == first + second


@given(
    st.lists(st.lists(st.integers(2, 5), min_size=1, max_size=3), min_size=1, max_size=9),
    st.integers(1, 4),
    st.integers(1, 3),
    st.sampled_from([None, 15]),
)
def test_dealing_gives_each_target_once_and_every_rank_equal_passes(lengths, ranks, size, width):
    ids = iter(range(1, 1000))
    rows = [[(np.fromiter(ids, int, n), np.ones(n, bool)) for n in row] for row in lengths]
    dealt = [
        [
            batches.collate(own, width and (size, width))
            for own in batches.shares(rows, rank, ranks, size)
        ]
        for rank in range(ranks)
    ]
    assert len({len(share) for share in dealt}) == 1
    seen = []
    for batch in (batch for share in dealt for batch in share):
        assert width is None or batch.input_ids.shape == (size, width)
        is_target = batch.labels != batches.IGNORED
        assert not is_target[:, 0].any()
        assert batch.labels[is_target].equal(batch.input_ids[is_target])
        for values in (batch.input_ids, batch.position_ids):  # Each follows its own sample's last.
            assert (values.diff()[is_target[:, 1:]] == 1).all()
        starts = (batch.input_ids > 0) & ~is_target
        assert (batch.position_ids[starts] == 0).all()
        seen += batch.labels[is_target].tolist()
    assert sorted(seen) == [id_ for row in rows for sample, _ in row for id_ in sample[1:]]
    assert len(seen) == batches.count_targets(rows)


def test_tool_calls_are_learned_and_their_results_are_not(tokenizer):
    call = {"role": "assistant", "tool_calls": [{"name": "clock"}]}
    messages = [MESSAGES[0], call, {"role": "tool", "content": "noon"}, MESSAGES[1]]
    calls = "{{ m.content }}{% for c in m.tool_calls or [] %}<{{ c.name }}>{% endfor %}"
    knows_tools = tiny.make_tokenizer(tiny.CHATML.replace("{{ m.content }}", calls))
    assert learned(knows_tools, messages) == ["<clock><|end|>", "yes<|end|>"]
    with pytest.raises(ValueError, match="prints nothing for the call of 'clock'"):
        learned(tokenizer, messages)


@pytest.mark.parametrize(
    ("template", "ends", "expected"),
    [
        (tiny.CHATML, [1, 3], ["yes<|end|>", "assistant <|end|>"]),
        (tiny.CHATML, [1], ["yes<|end|>", "assistant <|end|></s>"]),
        (tiny.CHATML + "</s>", [1], ["yes<|end|>", "assistant <|end|>\n</s>"]),
        (SPELLED, [1], ["yes<|im_end|>", "assistant <|im_end|></s>"]),
        (TEMPLATES["no end"][0], [1], ["yes\n", "assistant\n</s>"]),
        ("{% for m in messages %}{{ m.content }}{% endfor %}", [0], ["yes", "assistant <s>"]),
    ],
)
def test_a_chat_ends_with_a_token_at_which_the_base_model_stops(template, ends, expected):
    tokenizer = tiny.make_tokenizer(template)
    assert runs(tokenizer, *encode(Encoder(tokenizer, ends), MESSAGES)[:2]) == expected


@pytest.mark.hub
@pytest.mark.parametrize("model", ["HuggingFaceTB/SmolLM2-135M-Instruct", "gpt2"])
def test_real_tokenizers_keep_control_tokens_as_text(model):
    tokenizer = load_tokenizer(model)
    answer = f"Write {tokenizer.eos_token} to stop."
    ids, targets, _ = encode(Encoder(tokenizer), [MESSAGES[0], {**MESSAGES[1], "content": answer}])
    as_text = tokenizer(answer, split_special_tokens=True)["input_ids"]
    assert ids[targets].tolist() == [*as_text, tokenizer.eos_token_id]


def test_a_tokenizer_that_cannot_spell_a_control_token_says_so():
    pieces = [("<unk>", 0), ("</s>", 0), *((chr(code), -5) for code in range(10, 127))]
    core = Tokenizer(models.Unigram(pieces, 0))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="</s>", chat_template=PLAIN_TEMPLATE
    )
    with pytest.raises(ValueError, match="cannot spell '</s>' as text"):
        encode(Encoder(tokenizer), {"prompt": "a </s> b", "completion": "c"})


def long_text(length):
    shuffler = random.Random(0)
    words = [
        *SAMPLE.read_text().split()[:300],
        "\n\n",
        "  ",
        "-" * 90,
        "1234567",
        "</s>",
        "潮汐" * 40,
    ]
    return "".join(shuffler.choice(words) + " " * shuffler.randrange(2) for _ in range(length // 6))


@pytest.mark.parametrize("model", [None, pytest.param("gpt2", marks=pytest.mark.hub)])
def test_long_records_get_the_tokens_of_the_whole(tokenizer, monkeypatch, model):
    monkeypatch.setattr(windows, "WINDOW", 5000)
    tokenizer = load_tokenizer(model) if model else tokenizer
    encoder, text = Encoder(tokenizer), long_text(30_000) + "a" * 9001 + "."
    assert encoder.text(text, {})[0][:-1].tolist() == tokenizer(text)["input_ids"]
    messages = [MESSAGES[0], {**MESSAGES[1], "content": text.replace("</s>", "")}]
    assert learned(tokenizer, messages)[0].startswith(messages[1]["content"])


def test_only_the_start_of_a_long_chat_is_kept(tmp_path, tokenizer, monkeypatch):
    record = {"prompt": "Why?", "completion": long_text(30_000)}
    whole = tokenize(tmp_path, tokenizer, [record])
    monkeypatch.setattr(windows, "WINDOW", 5000)
    (tmp_path / "b").mkdir()
    cut = tokenize(tmp_path / "b", tokenizer, [record])
    assert (cut.fingerprint, cut.stop_tokens) == (whole.fingerprint, [])
    assert any("truncated" in remark for remark in cut.remarks)


@pytest.mark.parametrize("name", ["tokens", "samples", "summary.json", "order.npy", "edges.npy"])
@pytest.mark.parametrize("damage", ["flip", "cut", "remove"])
def test_a_damaged_cache_is_rebuilt(tmp_path, tokenizer, name, damage):
    def content():
        rows = prepare(tmp_path, tokenizer)[1].train
        return rows, [(i.tobytes(), t.tobytes()) for r in range(len(rows)) for i, t in rows[r]]

    rows, expected = content()
    path = (rows.folder if name.endswith(".npy") else rows.corpus.folder) / name
    stored = path.read_bytes()
    path.unlink()
    if damage != "remove":
        path.write_bytes(stored[:-5] + (bytes([stored[-5] ^ 1]) + stored[-4:]) * (damage == "flip"))
    assert content()[1] == expected and path.read_bytes() == stored


@pytest.fixture
def in_workers(monkeypatch):
    monkeypatch.setattr(corpus, "_BATCH_CHARS", 1000)
    monkeypatch.setattr(workers, "count_workers", lambda: 3)


def test_workers_change_neither_samples_nor_remarks(tmp_path, tokenizer, request):
    records = [{"id": 1, **json.loads(line)} for line in SAMPLE.read_text().splitlines()]
    records.insert(50, {"text": ""})
    alone = tokenize(tmp_path, tokenizer, records, 48)
    expected = alone.fingerprint, alone.remarks, alone.stop_tokens
    (alone.folder / "tokens").unlink()
    request.getfixturevalue("in_workers")
    shared = tokenize(tmp_path, tokenizer, records, 48)
    assert (shared.fingerprint, shared.remarks, shared.stop_tokens) == expected
    with pytest.raises(ValueError, match="line 62: expected text"):
        tokenize(tmp_path, tokenizer, [*records, {"txt": "a"}, *records])


def test_a_killed_worker_is_an_error_rather_than_a_hang(in_workers):
    parent = os.getpid()
    with pytest.raises(MemoryError, match="was killed"):
        list(workers.map_in_order(lambda _: os.getpid() == parent or os._exit(9), range(9)))


def test_the_summary_counts_all_that_is_not_used(tmp_path, tokenizer):
    named = [{**MESSAGES[0], "name": "Ann"}, {**MESSAGES[1], "weight": 0.5}]
    lines = [{"text": "a", "source": "web"}, {"messages": named, "id": 2}]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, lines)))
    (tmp_path / "b.jsonl").touch()
    names = [str(tmp_path / name) for name in ("a.jsonl", "b.jsonl")]
    remarks = corpus.tokenize(names, Encoder(tokenizer), 64, tmp_path / "cache").remarks
    assert [remark.replace(f"{tmp_path}/", "") for remark in remarks] == [
        "1 file with no records (first: b.jsonl)",
        "2 records with fields that are not used: source, id, name in a message "
        "(first: a.jsonl, line 1)",
        "1 record with a weight other than 0 or 1, taken as 1 (first: a.jsonl, line 2)",
    ]
