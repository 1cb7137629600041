"""DPO against TRL's trainer, in a world of one rank."""

import json

import pytest
import torch
import torch.distributed as dist
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from shardq import _world, export
from shardq.finetune.run.step import Stepper
from shardq.finetune.setup import data
from shardq.objectives.reference import Snapshot
from shardq.parallel import shards
from tests.data.test_preferences import turn
from tests.finetune import tiny
from tests.finetune.test_model import load
from tests.hf.tiny import decode_, loaded_whole

# TRL also scores the line break that ChatML prints after the token that stops a turn.
TEMPLATE = tiny.CHATML.replace("<|end|>\n", "<|end|>")
TEXTS = [
    ("Why is the sky blue?", " Air scatters blue light.", " No idea."),
    ("Tide?", " High.", " It is low, and it is falling."),
    ("The capital of Peru is L", "ima.", "ondon."),
    ("Bees collect", " nectar.", " nectar and stones."),
]


def explicit_chat(prompt, *answers):
    return [[turn("user", prompt)], *([turn("assistant", answer)] for answer in answers)]


def explicit(prompt, chosen, rejected):
    return {"prompt": prompt, "chosen": chosen, "rejected": rejected}


def implicit(prompt, chosen, rejected):
    return {"chosen": prompt + chosen, "rejected": prompt + rejected}


LAYOUTS = {
    "explicit chat": [explicit(*explicit_chat(*texts)) for texts in TEXTS],
    "implicit chat": [implicit(*explicit_chat(*texts)) for texts in TEXTS],
    "explicit text": [explicit(*texts) for texts in TEXTS],
    "implicit text": [implicit(*texts) for texts in TEXTS],
}


@pytest.fixture(scope="module", autouse=True)
def _group():
    _world.join()
    yield
    dist.destroy_process_group()


def start(llama, device, folder, records, *flags):
    (folder / "a.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    where = f"--data {folder}/a.jsonl --cache-dir {folder} --seq-len 64 --micro-batch-size 1"
    model, options = load(llama, device, *where.split(), "--dpo-beta", "0.3", *flags)
    tokenizer = AutoTokenizer.from_pretrained(llama, chat_template=TEMPLATE)
    found = data.prepare(options, tokenizer).train
    return Stepper(model, options), [found[i] for i in range(len(found))], tokenizer


@pytest.mark.parametrize(
    "layout", [pytest.param(n, marks=[pytest.mark.slow] * ("implicit" in n)) for n in LAYOUTS]
)
def test_loss_and_gradients_are_trls(llama, device, tmp_path, monkeypatch, layout):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    flags = ["--max-grad-norm", "0", *["--no-pack"] * (layout == "implicit chat")]
    stepper, sequences, tokenizer = start(llama, device, tmp_path, LAYOUTS[layout], *flags)
    module = stepper.model.module
    export(module, tmp_path / "reference", format="merged")
    first = stepper.train(sequences, 3e-3, 1)
    assert (first["loss"], first["margin"]) == (pytest.approx(0.693147), 0)
    export(module, tmp_path / "adapter", format="adapter")
    stepper.optimizer.step = lambda: gradients.update(
        (name, shards.local(p.grad).cpu())
        for name, p in module.named_parameters()
        if p.requires_grad
    )
    gradients = {}
    held_out, ours = stepper.evaluate(sequences), stepper.train(sequences, 0.0, 2)

    policy = PeftModel.from_pretrained(
        decode_(loaded_whole(llama, "cpu")), tmp_path / "adapter", is_trainable=True
    )
    tokenizer.pad_token = tokenizer.eos_token
    trainer = trl.DPOTrainer(
        policy,
        AutoModelForCausalLM.from_pretrained(tmp_path / "reference"),
        trl.DPOConfig(str(tmp_path), beta=0.3, use_cpu=True, bf16=False, report_to="none"),
        train_dataset=datasets.Dataset.from_list(LAYOUTS[layout]),
        processing_class=tokenizer,
    )
    loss = trainer.compute_loss(policy.train(), trainer.data_collator(list(trainer.train_dataset)))
    loss.backward()
    trainer.log({})
    theirs = trainer.state.log_history[-1]
    names = {"margin": "margins", "accuracy": "accuracies"}
    names |= {"chosen_reward": "chosen", "rejected_reward": "rejected"}
    expected = {name: theirs[f"rewards/{key}"] for name, key in names.items()}
    assert held_out == pytest.approx({"loss": loss.item(), **expected}, rel=1e-3, abs=1e-4)
    assert {name: ours[name] for name in held_out} == pytest.approx(held_out, rel=1e-3, abs=1e-4)
    assert ours["margin"] > 0.1
    for name, gradient in gradients.items():
        wanted = policy.get_parameter(name).grad
        assert (gradient - wanted).norm() < 1e-3 * wanted.norm()


@pytest.mark.parametrize("flags", ["--dtype bf16", "--compute int8 --dtype bf16"])
def test_the_reference_rounds_as_the_model_does(llama, device, tmp_path, flags):
    stepper, sequences, _ = start(llama, device, tmp_path, LAYOUTS["explicit chat"], *flags.split())
    logged = stepper.train(sequences, 1e-3, 1)
    assert logged["chosen_reward"] == logged["rejected_reward"] == 0
    assert stepper.train(sequences, 1e-3, 2)["margin"] > 0


@pytest.mark.gpu
def test_the_reference_waits_for_copies_of_offloaded_shards(device):
    layer = torch.nn.Linear(64, 64, bias=False)
    layer.weight = torch.nn.Parameter(torch.zeros(64, 64, pin_memory=True))
    reference, seen = Snapshot(layer), torch.empty(2, 64, 64, device=device)
    layer.weight.data.fill_(1)

    def copy_late(index):
        torch.cuda._sleep(200_000_000)
        seen[index].copy_(layer.weight.data, non_blocking=True)

    with torch.no_grad():
        copy_late(1)
        with reference():
            copy_late(0)
    assert seen.mean((1, 2)).tolist() == [0, 1]
