"""TRL's trainers on shardq models: `python tests/hf/trl_job.py FOLDER CASE...`.

One process, or one rank of two, trains each case, resumes it, generates, and leaves the outcome in
FOLDER for test_trl.py.
"""

import faulthandler
import gc
import importlib
import itertools
import os
import runpy
import sys
import time
import traceback
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from accelerate import DistributedType, PartialState
from datasets import Dataset, disable_progress_bars
from peft import PeftModel, get_peft_model
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.distributed.tensor import DTensor
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    PrinterCallback,
)

import shardq
from shardq import _world
from shardq.generation.scheduler import samples_of
from shardq.hf import tree
from shardq.hf.generate import method
from shardq.parallel import shards
from tests.hf import tiny

RANK, RANKS = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
ON_CPU = not torch.cuda.is_available()
CASE_SECONDS = 150 if ON_CPU else 75
STEPS = 2
EOS, PAD = 101, 102

TRAINERS = ("sft", "dpo", "grpo")
# How the model and its adapter come about; see `load`.
WITH_ADAPTER = ("built", "replicated", "continued", "bf16", "optimized")
LOADS = (*WITH_ADAPTER, "late", "tied", "head", "optimizedlate", "nf4config")
# Whether the trainer is given an FSDP config.
LAUNCHES = ("plain", "fsdp")
# These run with fewer ways of loading. Each has its module and the start of its classes' names.
OTHER_TRAINERS = {
    "kto": ("trl", "KTO"),
    "reward": ("trl", "Reward"),
    "distillation": ("trl", "Distillation"),
    "orpo": ("trl.experimental.orpo", "ORPO"),
    "simpo": ("trl.experimental.cpo", "CPO"),
    "gkd": ("trl.experimental.gkd", "GKD"),
}
CASES = [
    *map("-".join, itertools.product(TRAINERS, LOADS, LAUNCHES)),
    *map("-".join, itertools.product(OTHER_TRAINERS, ("late", "replicated"), LAUNCHES)),
    *("distillation-tied-plain", "sft-best-plain", "sft-best-fsdp", "example", "refusal"),
]


def words(start, count):
    return "".join(f" w{4 + (7 * start + 3 * i) % 90}" for i in range(count))


def dataset(kind):
    rows = range(8)
    if kind == "sft":
        return Dataset.from_dict({"text": [words(i, 5 + i % 4) for i in rows]})
    # The others take a mean over each rank's tokens, which is the whole mean only at one length.
    vary = kind in TRAINERS
    columns = {"prompt": [words(i, 2 + i % 3 * vary) for i in rows]}
    answers = [words(i + 20, 3 + i % 2 * vary) for i in rows]
    if kind in ("dpo", "orpo", "simpo", "reward"):
        columns["chosen"] = answers
        columns["rejected"] = [words(i + 40, 4 - i % 3 * vary) for i in rows]
    elif kind == "kto":
        columns |= {"completion": answers, "label": [i % 2 == 0 for i in rows]}
    elif kind == "gkd":
        turns = zip(columns.pop("prompt"), answers, strict=True)
        columns["messages"] = [
            [{"role": "user", "content": asked}, {"role": "assistant", "content": answer}]
            for asked, answer in turns
        ]
    return Dataset.from_dict(columns)


def reward(completion_ids, **_):
    return [float(sum(ids) % 17) for ids in completion_ids]


class SamplesByRow(transformers.LogitsProcessor):
    """Draws that depend on a row's text and its place in the whole batch, and not on the rank."""

    def __call__(self, input_ids, scores):
        first = _world.rank() * len(input_ids)
        for row, tokens in enumerate(input_ids):
            generator = torch.Generator().manual_seed(
                1000 * (first + row) + int(tokens[tokens != PAD].sum())
            )
            noise = torch.rand(scores.shape[1], generator=generator).to(scores)
            scores[row, (scores[row] + 20 * noise).argmax()] = 1e4
        return scores


def samples_by_row(prompts, settings):
    """The same, for the engine."""
    first = _world.rank() * len(prompts)
    return samples_of(prompts, settings._replace(seed=0), places=range(first, first + len(prompts)))


def trl_class(kind, ending):
    module, name = OTHER_TRAINERS.get(kind, ("trl", kind.upper()))
    return getattr(importlib.import_module(module), name + ending)


def arguments(kind, how, launch, out):
    options = {
        "output_dir": str(out),
        "max_steps": STEPS,
        "save_steps": 1,
        "eval_strategy": "steps",
        "eval_steps": 1,
        "per_device_eval_batch_size": 4 // RANKS,
        "logging_steps": 1,
        "learning_rate": 1e-2,
        "adam_epsilon": 1e-3,  # Adam would otherwise blow up the rounding of tiny gradients.
        "per_device_train_batch_size": 4 // RANKS,
        "gradient_accumulation_steps": 2,
        "bf16": how == "bf16",
        "use_cpu": ON_CPU,
        "disable_tqdm": True,
        "report_to": "none",
    }
    if how == "best":  # The loss falls, so the first checkpoint counts as the best.
        options |= {"load_best_model_at_end": True, "metric_for_best_model": "loss"}
        options |= {"greater_is_better": True, "eval_on_start": True, "save_total_limit": 2}
    if launch == "fsdp":
        sharded = {"state_dict_type": "SHARDED_STATE_DICT"} if how == "replicated" else {}
        options |= {"fsdp": True, "fsdp_config": {"version": 2, **sharded}}
    if kind == "grpo":
        options |= {"num_generations": 2, "max_completion_length": 3, "beta": 0.1}
        # The other losses weigh tokens by how they fall into micro-batches.
        options |= {"loss_type": "grpo"}
    options |= {
        "simpo": {"loss_type": "simpo", "cpo_alpha": 0.0},
        # Otherwise GKD divides by all ranks' tokens, and the gradient is then averaged again.
        "gkd": {"lmbda": 0.0, "average_tokens_across_devices": False},
        "distillation": {"max_completion_length": 3, "shuffle_dataset": False},
    }.get(kind, {})
    return trl_class(kind, "Config")(**options)


def load(how, path, device, scores=False):
    """The model, and the `peft_config` for the trainer."""
    folder = path / ("tied" if how == "tied" else "model")
    lora = tiny.lora(modules_to_save=["lm_head", "norm"] if how.endswith("head") else None)
    head = {"auto_class": AutoModelForSequenceClassification, "num_labels": 1} if scores else {}
    lora.task_type = "SEQ_CLS" if scores else lora.task_type
    if how in ("built", "builthead", "replicated", "bf16", "optimized"):
        options = {"replicate_adapter": how in ("replicated", "optimized"), **head}
        options["dtype"] = torch.bfloat16 if how == "bf16" else None
        model = tiny.perturb_(shardq.from_pretrained(folder, peft_config=lora, **options))
        return shardq.optimize_(model) if how == "optimized" else model, None
    if how == "optimizedlate":
        return shardq.optimize_(shardq.from_pretrained(folder)), lora
    if how == "continued":
        base = shardq.from_pretrained(folder)
        return PeftModel.from_pretrained(base, path / "adapter", is_trainable=True), None
    if how == "nf4config":
        options = {"quantization_config": shardq.NF4Config(), "device_map": {"": device}}
        return AutoModelForCausalLM.from_pretrained(folder, **options), lora
    return shardq.from_pretrained(folder, **head), lora


def make_trainer(kind, how, launch, path, out):
    args = arguments(kind, how, launch, out)
    model, peft_config = load(how, path, args.device, scores=kind == "reward")
    extras = {"reward_funcs": reward} if kind == "grpo" else {}
    if kind in ("gkd", "distillation"):
        teacher = "tied" if how == "replicated" else "teacher"
        extras["teacher_model"] = shardq.from_pretrained(path / teacher)
    if launch == "fsdp" and ON_CPU:
        # accelerate turns FSDP on only for accelerators, though the rest of its code needs none.
        PartialState().distributed_type = DistributedType.MULTI_GPU
    # Rank 0's draw has to win. accelerate instead keeps each rank's rows of that rank's own draw.
    torch.manual_seed(0 if how == "nf4config" else _world.rank())
    trainer = trl_class(kind, "Trainer")(
        model=model,
        args=args,
        train_dataset=dataset(kind),
        eval_dataset=dataset(kind).select(range(4)),
        processing_class=AutoTokenizer.from_pretrained(path / "model", padding_side="left"),
        peft_config=peft_config,
        **extras,
    )
    trainer.remove_callback(PrinterCallback)
    assert trainer.is_fsdp_enabled == (launch == "fsdp")
    if kind == "grpo" and how.startswith("optimized"):
        method.samples_of = samples_by_row
        warnings.filterwarnings("error", "shardq leaves generation(?!.*MinLength)")
    elif kind in ("grpo", "distillation"):
        generate = trainer.model.generate
        trainer.model.generate = lambda *a, **k: generate(
            *a, **k, logits_processor=[SamplesByRow()]
        )
    return trainer


def adapter_of(model):
    shards.reshard(model)
    named = ((name, p) for name, p in model.named_parameters() if ".default." in name)
    return {name: shards.whole(p).to("cpu", torch.float32, copy=True) for name, p in named}


def logged(trainer, name):
    return [float(log[name]) for log in trainer.state.log_history if name in log]


def check_ranks(model, sharded):
    adapter, *others = _world.gather(adapter_of(model))
    for other in others:
        torch.testing.assert_close(other, adapter, rtol=0, atol=0)
    state = tree.base_state(tree.base_model(model))
    assert len(tiny.packed_names(model)) == 14
    for name in tiny.packed_names(model) if sharded and RANKS > 1 else ():
        assert isinstance(state[name], DTensor), f"{name} is not sharded"
        assert len(state[name].to_local().packed) * RANKS == len(state[name])
    return adapter


def train(case, path):
    kind, how, launch = case.split("-")
    out = path / f"{case}-{RANKS}"
    trainer = make_trainer(kind, how, launch, path, out / "straight")
    trainer.train()
    model, device = trainer.model, trainer.args.device
    adapter = check_ranks(model, sharded=how != "nf4config" or launch == "fsdp")
    assert all(value.any() for value in adapter.values())
    assert trainer.model_wrapped is model or (how, launch) == ("nf4config", "plain")

    if (how, launch) == ("replicated", "fsdp"):  # With sharded state dicts Trainer writes nothing.
        shardq.export(model, out / "saved")
    else:
        trainer.save_model(out / "saved")
    _world.gather(None)
    stored = load_file(out / "saved" / "adapter_model.safetensors")
    for name, value in adapter.items():
        key = name.replace(".modules_to_save", "").replace(".default", "")
        assert torch.equal(stored[key].float(), value), name

    if how == "best":
        best = load_file(out / "straight" / "checkpoint-1" / "adapter_model.safetensors")
        torch.testing.assert_close(stored, best, rtol=0, atol=0)
    prompt = tiny.TOKENS[:, :4].chunk(RANKS)[_world.rank()].to(device)
    inputs = {"input_ids": prompt, "attention_mask": torch.ones_like(prompt)}
    if kind != "reward":
        prompt = model.eval().generate(**inputs, min_new_tokens=3, max_new_tokens=3)
    tokens = torch.cat(_world.gather(prompt.cpu()))

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        resumed = make_trainer(kind, how, launch, path, out / "resumed")
    resumed.train(resume_from_checkpoint=str(out / "straight" / "checkpoint-1"))
    assert not (out / "resumed" / "checkpoint-1").exists()
    return {
        "adapter": adapter,
        "resumed": adapter_of(resumed.model),
        "tokens": tokens,
        "warned": any("before you resume" in str(warning.message) for warning in caught),
        "grad_norms": logged(trainer, "grad_norm"),
        "eval_losses": logged(trainer, "eval_loss"),
    }


def example(path):
    main = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "sft.py"))["main"]
    out = path / f"example-{RANKS}"
    argv = f"--model {path}/model --data {path}/data.jsonl --steps {STEPS}".split()
    straight = main([*argv, "--out", f"{out}/a"])
    adapter = check_ranks(straight.model, sharded=True)
    _world.gather(None)
    assert (out / "a" / "adapter_model.safetensors").exists()
    resumed = main([*argv, "--out", f"{out}/b", "--resume", f"{out}/a/checkpoint-1"])
    assert all(value.any() for value in adapter.values())
    return {"adapter": adapter, "resumed": adapter_of(resumed.model), "warned": False}


def refusal(path):
    """TRL multiplies by the head's weight itself, which FSDP2 does not see."""
    try:
        make_trainer("sft", "builthead", "fsdp", path, path / "refusal").train()
    except RuntimeError as error:
        return {"message": str(error)}
    return {"message": "It trained."}


def write_inputs(path):
    vocabulary = Tokenizer(models.WordLevel({f"w{i}": i for i in range(101)}, unk_token="w3"))
    vocabulary.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=vocabulary, pad_token="<pad>", eos_token="<eos>"
    )
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    assert (tokenizer.eos_token_id, tokenizer.pad_token_id) == (EOS, PAD)
    special = {"pad_token_id": PAD, "eos_token_id": EOS, "vocab_size": 103}
    tokenizer.save_pretrained(tiny.save(path / "model", **special))
    tiny.save(path / "tied", "qwen2", **special)
    tiny.save(path / "teacher", initializer_range=0.1, **special)
    base = AutoModelForCausalLM.from_pretrained(path / "model")
    get_peft_model(base, tiny.lora(init_lora_weights=False)).save_pretrained(path / "adapter")
    dataset("sft").to_json(path / "data.jsonl")


def outcome_file(path, case, ranks, rank):
    return path / f"{case}-{ranks}-rank{rank}.pt"


def main(path, *cases):
    if ON_CPU:  # Trainer otherwise resumes several ranks onto "cpu:0", which torch.load refuses.
        os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
    transformers.logging.set_verbosity_error()
    disable_progress_bars()
    gc.freeze()  # Checkpointing collects garbage, which is slow over all that was imported.
    for case in cases:
        start = time.monotonic()
        os.environ.pop("ACCELERATE_USE_FSDP", None)  # accelerate leaves it set for good.
        faulthandler.dump_traceback_later(CASE_SECONDS, exit=True)  # Shows where it hangs.
        try:
            special = {"example": example, "refusal": refusal}.get(case)
            outcome = special(path) if special else train(case, path)
        except Exception:  # noqa: BLE001
            torch.save({"error": traceback.format_exc()}, outcome_file(path, case, RANKS, RANK))
            print(f"FAILED: {case} on rank {RANK} of {RANKS}", flush=True)
            os._exit(1)  # The other rank may be in a collective, so the group is of no more use.
        torch.save(outcome, outcome_file(path, case, RANKS, RANK))
        if RANK == 0:
            print(f"ran: {case} on {RANKS} in {time.monotonic() - start:.1f} s", flush=True)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
