"""On every causal language model, `optimize_` equals the stock model, or says that it does not."""

import copy
import functools
import warnings
from contextlib import suppress
from typing import NamedTuple

import pytest
import torch
from peft import get_peft_model
from torch import nn
from transformers import AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.pytorch_utils import Conv1D

import shardq
from shardq.hf.families.table import FAMILIES, family_of
from tests.checks import relative_error
from tests.hf import pairs, tiny
from tests.hf.shrinking import tiny_config

KINDS = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, key=lambda kind: (kind != "llama", kind))
MOST_PARAMETERS = 20_000_000
TOLERANCE = 1e-3
LEAST_SHARE_EQUAL = 0.9
CPU = torch.device("cpu")
# PEFT refuses these layers, or its wrapper breaks the stock model.
NOT_ADAPTED = ("mixer.out_proj", "mamba.out_proj", "router", "gate", "o_a_proj")
# Nearly every family outside the table gets this warning, so it excuses no difference.
ONLY_SLOWER = "off its fast path"


class Outcome(NamedTuple):
    verdict: str  # "equal", "skipped", "refused", "warned" or "wrong".
    detail: str = ""


def build(kind):
    config = tiny_config(kind)
    with torch.device("meta"):
        blank = AutoModelForCausalLM.from_config(copy.deepcopy(config))
    if (count := sum(p.numel() for p in blank.parameters())) > MOST_PARAMETERS:
        raise ValueError(f"it still has {count:,} parameters")
    torch.manual_seed(0)
    base = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    for parameter in base.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    shardq.quantize_(base, search=False)
    targets = [
        name
        for name, module in base.named_modules()
        if isinstance(module, (nn.Linear, Conv1D))
        and module is not base.get_output_embeddings()
        and not name.endswith(NOT_ADAPTED)
    ]
    model = get_peft_model(base, tiny.lora(target_modules=targets))
    return tiny.perturb_(model).train()


def packed_batch():
    """No sample's first token is scored, as in the batches that trainers pack."""
    inputs = pairs.batch(CPU, "packed")
    inputs["labels"][inputs["position_ids"] == 0] = -100
    return inputs


def one_sample_a_row(packed):
    firsts = (packed["position_ids"].flatten() == 0).nonzero().flatten()
    samples = packed["input_ids"].flatten().tensor_split(firsts[1:])
    ids = nn.utils.rnn.pad_sequence(samples, batch_first=True)
    labels = ids.masked_fill(ids == 0, -100)
    return {"input_ids": ids, "labels": labels, "attention_mask": (ids != 0).long()}


def step(model, inputs):
    """The loss and the gradients. Some models write to their inputs."""
    output, grads = pairs.run(model, {"use_cache": False, **copy.deepcopy(inputs)})
    return output.loss.detach(), grads


def describe(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


def differences(model, batches, expected):
    for name, inputs in batches.items():
        loss, grads = map(relative_error, step(model, inputs), expected[name])
        if not (loss < TOLERANCE and grads < TOLERANCE):
            yield f"{name}: the loss is off by {loss:.1e} and the gradients by {grads:.1e}"


def stock_results(model):
    """The batches that the stock model runs, and its loss and gradients on each."""
    stock = pairs.stock_twin(copy.deepcopy(model))
    batches = {name: pairs.batch(CPU, name) for name in ("whole", "right")}
    results = {name: step(stock, inputs) for name, inputs in batches.items()}
    if not all(grads.isfinite().all() and grads.any() for _, grads in results.values()):
        raise ValueError("its gradients are zero or not finite")
    packed = packed_batch()
    if is_in_table(model):  # The fast path keeps samples apart, even where stock layers do not.
        batches["packed"], results["packed"] = packed, step(stock, one_sample_a_row(packed))
    else:
        with suppress(TypeError, ValueError):  # Not every model takes positions.
            batches["packed"], results["packed"] = packed, step(stock, packed)
    return batches, results


def is_in_table(model):
    return any(map(family_of, model.modules()))


@functools.cache
def outcome_of(kind):
    try:
        model = build(kind)
        batches, expected = stock_results(model)
    except Exception as error:  # noqa: BLE001 (whatever the stock model raises)
        return Outcome("skipped", describe(error))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            shardq.optimize_(model, activations="recompute")
            found = "; ".join(differences(model, batches, expected))
        except Exception as error:  # noqa: BLE001 (a loud failure is allowed, and counted)
            return Outcome("refused", describe(error))
    said = [text for each in caught if "shardq" in (text := str(each.message))]
    slower = [text for text in said if ONLY_SLOWER in text]
    if slower and is_in_table(model):
        return Outcome("wrong", slower[0])
    if not found:
        return Outcome("equal")
    excuses = [text for text in said if text not in slower]
    return Outcome("warned", f"{found}; {excuses[0]}") if excuses else Outcome("wrong", found)


@pytest.mark.parametrize(
    "kind", [KINDS[0], *(pytest.param(kind, marks=pytest.mark.slow) for kind in KINDS[1:])]
)
def test_no_architecture_differs_in_silence(kind):
    verdict, detail = outcome_of(kind)
    if verdict == "skipped":
        pytest.skip(f"no tiny stock {kind} model runs: {detail}")
    assert verdict != "wrong", detail
    if verdict != "equal":
        pytest.xfail(f"{verdict}: {detail}")


@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    "kinds", [KINDS[:1], pytest.param(KINDS, marks=pytest.mark.slow)], ids=["one", "all"]
)
def test_nearly_all_architectures_equal_the_stock_model(kinds):
    """Skips, errors and warnings pass the test above, so this one bounds their number."""
    others = {kind: outcome_of(kind) for kind in kinds if outcome_of(kind).verdict != "equal"}
    assert 1 - len(others) / len(kinds) >= LEAST_SHARE_EQUAL, others
    assert not others.keys() & FAMILIES.keys(), others
