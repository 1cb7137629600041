"""Prompts for the model to answer, its replies as sequences, and the shipped reward."""

import csv
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardq.data import corpus
from shardq.data.rollouts import Rollout, balance
from shardq.data.rules import Rules
from shardq.data.tokenize.template import with_fixed_date
from shardq.data.tokenize.tokens import Encoder
from shardq.finetune.rl.answers import final_answer
from tests.data import templates
from tests.data.test_templates import every_template
from tests.finetune import tiny

CHAT = [{"role": "user", "content": "Tide?"}]
ANSWER = {"role": "assistant", "content": "High."}
THINKS = tiny.CHATML.replace("assistant\n{% endif", "assistant\n<think>{% endif")


@pytest.fixture(scope="module")
def tokenizer():
    return tiny.make_tokenizer(THINKS)


def write(path, records):
    with path.open(
        "w", encoding="utf-8-sig" if path.suffix == ".csv" else "utf-8", newline=""
    ) as f:
        if path.suffix == ".csv":
            csv.writer(f).writerows([records[0], *(record.values() for record in records)])
        else:
            f.writelines(json.dumps(record) + "\n" for record in records)
    return [str(path)]


def read(path, records, tokenizer, **columns):
    names, rules = write(path, records), Rules(prompts=True)
    return corpus.tokenize(
        names, Encoder(tokenizer), 50, path.parent / "cache", columns, rules=rules
    )


@pytest.mark.parametrize("kind", [".jsonl", ".csv"])
@pytest.mark.parametrize(
    ("record", "columns"),
    [
        ({"prompt": CHAT}, {}),
        ({"messages": [*CHAT, ANSWER]}, {}),
        ({"conversations": [{"from": "human", "value": "Tide?"}]}, {}),
        ({"Question": "Tide?"}, {}),
        ({"problem": "Tide?", "prompt": "unused"}, {"question": "problem"}),
    ],
)
def test_a_chat_ends_as_the_template_opens_an_answer(tmp_path, tokenizer, record, columns, kind):
    records = [record | {"Solution": "007"}] * 2
    found = read(tmp_path / f"a{kind}", records, tokenizer, answer="solution", **columns)
    expected = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    assert found[1][0].tolist() == expected and found.stop_tokens == [3]
    place, fields = found.record(1)
    assert place.endswith(f"a{kind}, line {2 + (kind == '.csv')}") and fields["prompt"] == CHAT
    assert fields["solution"] == fields["answer"] == "007"


@every_template
@pytest.mark.parametrize("settings", [{}, {"enable_thinking": False}])
def test_prompts_are_those_of_real_templates(tmp_path, name, settings):
    tokenizer = templates.tokenizer_for(name)
    names = write(tmp_path / "a.jsonl", [{"prompt": CHAT, "chat_template_kwargs": settings}])
    found = corpus.tokenize(
        names, Encoder(tokenizer), 9000, tmp_path / "c", rules=Rules(prompts=True)
    )
    settings = settings | {"add_generation_prompt": True, "tokenize": False}
    settings["chat_template"] = with_fixed_date(templates.source(name))
    in_parts = [{"role": "user", "content": [{"type": "text", "text": "Tide?"}]}]
    text = tokenizer.decode(found[0][0])
    assert "Tide?" in text
    assert any(text == tokenizer.apply_chat_template(chat, **settings) for chat in (CHAT, in_parts))
    stops = {"gptoss": ["<|return|>"], "qwen3": ["<|im_end|>"], "llama3_2": ["<|eot_id|>"]}
    if name in stops:
        assert tokenizer.convert_ids_to_tokens(found.stop_tokens) == stops[name]


def test_plain_text_is_continued_and_nothing_is_skipped_in_silence(tmp_path, tokenizer):
    records = [{"prompt": "One, two,", "tests": [1, {"a": None}]}, {"prompt": " "}]
    records += [{"prompt": "long " * 50}, {"question": "<|end|>"}]
    found = read(tmp_path / "a.jsonl", records, tokenizer)
    assert len(found) == 2 and found[0][0].tolist() == tokenizer("One, two,")["input_ids"]
    assert found.record(0)[1] == records[0]
    assert found[1][0].tolist().count(3) == 1  # The user's text stays text.
    for remark in ("no chat template", "skipped: no prompt", "more than --seq-len"):
        assert remark in "\n".join(found.remarks)


def test_a_columns_keys_keep_their_order_and_unused_fields_are_named(tmp_path, tokenizer):
    record = {"prompt": "Add", "system": "Be brief", "args": {"nums": [1], "k": 1}}
    found = read(tmp_path / "a.jsonl", [record], tokenizer)
    assert list(found.record(0)[1]["args"]) == ["nums", "k"]
    assert "with system, which a prompt in plain text leaves out" in "\n".join(found.remarks)


def test_another_answer_is_other_data(tmp_path, tokenizer):
    one, other = (
        read(tmp_path / "a.jsonl", [{"prompt": "A", "answer": n}], tokenizer) for n in "12"
    )
    assert one.fingerprint != other.fingerprint


def test_a_record_with_no_prompt_is_named(tmp_path, tokenizer):
    with pytest.raises(ValueError, match=r"a.jsonl, line 1: .* found problem; .*question=NAME"):
        read(tmp_path / "a.jsonl", [{"problem": "Tide?"}], tokenizer)


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"text": "A tale."}, True),
        ({"prompt": "Tide?", "completion": "High."}, True),
        ({"messages": [*CHAT, ANSWER]}, True),
        ({"messages": CHAT}, False),
        ({"prompt": CHAT, "answer": "4"}, False),
        ({"question": "Tide?", "answer": ""}, False),
    ],
)
def test_answers_are_told_from_prompts_alone(tmp_path, record, expected):
    assert corpus.has_answers(write(tmp_path / "a.jsonl", [record]), {}, Rules()) == expected


@given(st.lists(st.integers(1, 39), max_size=60), st.integers(1, 5))
def test_ranks_get_about_as_many_tokens(lengths, ranks):
    rollouts = [Rollout.of([0], [index] * length) for index, length in enumerate(lengths)]
    sequences = balance(rollouts, 40, ranks, pack=True)
    assert sorted(r.ids[1] for sequence in sequences for r in sequence) == [*range(len(lengths))]
    tokens = [sum(len(r.ids) for r in sequence) for sequence in sequences]
    assert all(0 < count <= 40 for count in tokens)
    by_rank = [sum(tokens[rank::ranks]) for rank in range(ranks)]
    assert max(by_rank) - min(by_rank) <= max(lengths, default=0) + 1


@pytest.mark.parametrize(
    ("reply", "answer", "reward"),
    [
        ("3 + 4 = 7.", "7", 1),
        ("7 is wrong, it is 17", 7, 0),
        ("10-3", "-3", 0),
        ("It is \u22123 degrees.", -3, 1),
        ("The answer is 12, since 3 x 4 gives that in 1 step.", "12", 1),
        ("The answer is 3 + 4 = 7", "7", 1),
        ("**Answer:** $1,250.00", "Add them.\n#### 1250", 1),
        (r"So \boxed{\frac{1}{2}}, after 3 steps", 0.5, 1),
        (r"\boxed{x^{2}}", "$x^{2}$", 1),
        ("It is .5", "0.50", 1),
        ("0.00001", 1e-5, 1),
        ("<answer>\nLima\n</answer> I think", "lima", 1),
        ("Hmm.\nLima.", "Lima", 1),
        ("Lima or Quito", "Lima", 0),
        ("<think>The answer is 7", "7", 0),
        ("<think>The answer is 7</think> 8", "8", 1),
        ("0", 0, 1),
        ("", "7", 0),
        ("1/0 or " + "9" * 9000, "7", 0),
        ("7", " ", None),
        ("7", [], None),
        ("98765.4", 98765.4, 1),
        ("0.00001", "1e-05", 1),
        *((rf"\boxed{{{more}}}", 2, 0) for more in (r"2\sqrt{3}", "2^{10}", "(2, 4)", r"\sqrt{2}")),
        (r"\boxed{\frac{\sqrt{2}}{2}}", 2, 0),
        ("The answer is 1, 2, 3 or 4", 1, 0),
        (r"\boxed{1\,000}", 1000, 1),
        (r"\boxed{1,\!000 \text{ eggs}}", 1000, 1),
        (r"\boxed{90^\circ}", 90, 1),
        (r"\boxed{1\frac{1}{2}}", 1.5, 1),
        ("The answer is -$5", -5, 1),
        ("#### Step 3: add\nSo she has 18 eggs.", 18, 1),
        ("The answer is 5. Check: 5+2=7", 5, 1),
        (r"\boxed{\text{B}}", "B", 1),
        ("The answer is (B).", "B", 1),
        ("Lima", ["Quito", "lima"], 1),
    ],
    ids=lambda value: str(value)[:20],
)
def test_the_shipped_reward(reply, answer, reward):
    as_chat = [{"role": "assistant", "content": reply}]
    assert final_answer([reply, as_chat], [answer] * 2) == [reward] * 2
