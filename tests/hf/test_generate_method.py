"""`model.generate` after `optimize_`, beside the stock one."""

import copy
import inspect
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig, StoppingCriteriaList

import shardq
from shardq.generation import budget
from shardq.hf.generate import engine
from tests.finetune.tiny import make_model
from tests.hf.generating import prompts_of, stock_logits
from tests.hf.pairs import build, pair

pytestmark = pytest.mark.filterwarnings("error:shardq")


@pytest.fixture(scope="module")
def models(device):
    return [model.eval() for model in pair(device)]


@pytest.fixture
def inputs(device):
    ids = torch.tensor(prompts_of(7, 7, 7), device=device)
    mask = (torch.arange(7) >= torch.tensor([[0], [6], [2]])).long().to(device)
    return {"input_ids": ids * mask, "attention_mask": mask, "max_new_tokens": 8}


@pytest.fixture
def runs(monkeypatch):
    calls, run = [], engine.Engine.run
    monkeypatch.setattr(engine.Engine, "run", lambda *args: calls.append(run(*args)))
    return calls


def assert_same(models, *args, **kwargs):
    ours, stock = (model.generate(*args, **kwargs) for model in models)
    torch.testing.assert_close(ours, stock)
    return ours


def some_ends(models, inputs):
    """Tokens that end two of the rows early."""
    return models[1].generate(**inputs)[[0, 2], [9, 11]].tolist()


def test_greedy_decoding_returns_what_it_did(models, inputs, runs):
    ends = some_ends(models, inputs)
    for options in (
        {"eos_token_id": None},
        {"eos_token_id": ends, "pad_token_id": 77},
        {"eos_token_id": ends, "pad_token_id": None},
        {"eos_token_id": list(range(101))},
        {"max_new_tokens": None, "max_length": 9, "use_cache": False},
        {"generation_config": GenerationConfig(eos_token_id=ends[0]), "attention_mask": None},
        {"do_sample": True, "top_k": 1, "num_return_sequences": 2, "temperature": 0.5},
        {"do_sample": True, "top_p": 0.0},
        {"max_new_tokens": 3.5, "tokenizer": object()},
        {"eos_token_id": torch.tensor(ends), "pad_token_id": None},
    ):
        runs.clear()
        assert_same(models, **inputs | options)
        assert runs
    assert_same(models, inputs["input_ids"][:1], max_new_tokens=3)


def test_samples_have_the_stock_distribution_and_follow_torchs_seed(models, inputs, runs):
    options = {"do_sample": True, "temperature": 0.6, "top_k": 6, "top_p": 0.8, "max_new_tokens": 1}
    prompt = inputs["input_ids"][:1]
    stock = models[1].generate(prompt, **options, return_dict_in_generate=True, output_scores=True)
    results = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        results.append(models[0].generate(prompt, **options, num_return_sequences=2000)[:, -1])
    shares, expected = results[0].bincount(minlength=101) / 2000, stock.scores[0][0].softmax(0)
    assert torch.equal(shares > 0, expected > 0) and (shares - expected).abs().max() < 0.04
    assert torch.equal(*results[:2]) and not torch.equal(*results[1:]) and len(runs) == 3


class Heard(list):
    def put(self, tokens):
        self.append(tokens.tolist())

    def end(self):
        self.append("end")


@pytest.mark.parametrize("slots", [2, 8])
@pytest.mark.parametrize("has_ends", [True, False])
def test_streamers_and_stopping_criteria(models, inputs, runs, monkeypatch, slots, has_ends):
    monkeypatch.setattr(budget, "MOST_SEQUENCES", slots)

    def after_some_tokens(ids, scores):
        return ids.shape[1] >= ids.new_tensor([13, 9, 12])

    options = {"eos_token_id": some_ends(models, inputs) if has_ends else None, "pad_token_id": 77}
    options["stopping_criteria"] = StoppingCriteriaList([after_some_tokens])
    heard = Heard(), Heard()
    ours, stock = (
        model.generate(**inputs, **options, streamer=streamer)
        for model, streamer in zip(models, heard, strict=True)
    )
    assert torch.equal(ours, stock) and heard[0] == heard[1] and runs


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"num_beams": 2}, "beam search"),
        ({"max_time": 1e3}, "max_time"),
        ({"repetition_penalty": 2.0}, "RepetitionPenaltyLogitsProcessor"),
        ({"logits_processor": [lambda ids, scores: -scores]}, "logits_processor"),
        ({"prompt_lookup_num_tokens": 2}, "assisted generation"),
        ({"attention_mask": [[1, 1, 1, 0, 1, 1, 1]]}, "not on the left"),
        ({"position_ids": [[0, 2, 4, 6, 8, 10, 12]]}, "position_ids"),
        ({"adapter_names": ["__base__"]}, "has a hook"),
    ],
)
def test_other_options_run_the_stock_code_with_one_warning(models, inputs, runs, options, reason):
    ids = inputs["input_ids"][:1]
    options = {
        k: ids.new_tensor(v) if k.endswith(("mask", "ids")) else v for k, v in options.items()
    }
    with pytest.warns(UserWarning, match=f"shardq leaves generation.*{reason}"):
        assert_same(models, input_ids=ids, max_new_tokens=5, **options)
    assert_same(models, input_ids=ids, max_new_tokens=5, **options)
    assert not runs


def test_threads_take_turns_and_others_may_run_the_model(models, inputs, runs):
    ours, stock = models
    ids, expected = inputs["input_ids"][:1], stock.generate(**inputs)
    logits, nested = stock(ids).logits, stock.generate(ids, max_new_tokens=2)

    def run_the_model(*_):
        torch.testing.assert_close(ours(ids).logits, logits)
        assert torch.equal(ours.generate(ids, max_new_tokens=2), nested)
        return False

    def call(_):
        return ours.generate(**inputs, stopping_criteria=[run_the_model])

    with ThreadPoolExecutor(3) as pool:
        assert all(torch.equal(tokens, expected) for tokens in pool.map(call, range(3)))
    assert len(runs) == 3


def test_a_row_that_does_not_fit_is_left_to_transformers(models, inputs, monkeypatch):
    monkeypatch.setattr(engine, "free_bytes", lambda device: -1)
    heard = Heard(), Heard()
    with pytest.warns(match="does not hold a row's cache"):
        ours = models[0].generate(**inputs, streamer=heard[0])
    assert torch.equal(ours, models[1].generate(**inputs, streamer=heard[1]))
    assert heard[0] == heard[1]


def test_an_earlier_wrapper_gets_what_it_did(device, inputs):
    base = build(device).unload().eval()
    stock = base.generate
    base.generate = lambda **options: stock(**options)[:, 7:]
    with pytest.warns(match="wrapped before optimize_"):
        shardq.optimize_(base)
    assert base.generate(**inputs).shape == (3, 8)


def test_scores_and_mistakes_are_transformers_own(models, inputs):
    with pytest.warns(match="more than tokens"):
        output = models[0].generate(**inputs, return_dict_in_generate=True, output_logits=True)
    row = output.sequences[0].tolist()
    expected = stock_logits(models[1], row[:7], row[7:])
    torch.testing.assert_close(torch.stack(output.logits)[:, 0].cpu(), expected, atol=1e-4, rtol=0)
    with pytest.raises(ValueError, match="strictly positive"):
        models[0].generate(**inputs, do_sample=True, temperature=0.0)
    with pytest.raises(ValueError, match="not used by the model"), pytest.warns(match="max_tokens"):
        models[0].generate(**inputs, max_tokens=3)


def test_the_method_keeps_its_signature_and_copies_use_their_own_weights(device, inputs, runs):
    base = build(device).unload().eval()
    signature, expected = inspect.signature(base.generate), base.generate(**inputs)
    shardq.optimize_(shardq.optimize_(base))
    assert inspect.signature(base.generate) == signature
    copies = copy.deepcopy(base), pickle.loads(pickle.dumps(base))
    base.model.norm.weight.data.neg_()
    assert all(torch.equal(each.generate(**inputs), expected) for each in copies)
    assert not torch.equal(base.generate(**inputs), expected) and len(runs) == 2


def test_lm_evaluation_harness_gets_the_engine(device, tmp_path, runs):
    harness = pytest.importorskip("lm_eval.models.huggingface")
    from lm_eval.api.instance import Instance

    folder = make_model(tmp_path)
    tokenizer, replies = AutoTokenizer.from_pretrained(folder), []
    options = {"until": ["e"], "max_gen_toks": 12}
    asked = [Instance("generate_until", {}, (text, options), 0) for text in ("How many", "A")]
    for prepare in (shardq.optimize_, lambda model: model):
        model = prepare(shardq.quantize_(AutoModelForCausalLM.from_pretrained(folder).to(device)))
        replies.append(harness.HFLM(model, tokenizer=tokenizer, batch_size=2).generate_until(asked))
    assert replies[0] == replies[1] and any(replies[0]) and len(runs) == 1
