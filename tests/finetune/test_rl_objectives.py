"""GRPO and distillation against TRL's trainers on the same replies, in a world of one rank."""

import json

import numpy as np
import pytest
import torch
import torch.distributed as dist
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from shardq import _world, export
from shardq.data.rollouts import Rollout
from shardq.finetune.rl import rollouts
from shardq.finetune.rl.rewards import Rewards
from shardq.finetune.run.step import Stepper
from shardq.finetune.setup import data
from shardq.finetune.setup.teacher import Teacher
from shardq.generation.sampler import Reply
from shardq.parallel import shards
from tests.checks import slow_on_cpu
from tests.finetune import scoring, tiny
from tests.finetune.test_model import load
from tests.hf.tiny import decode_, loaded_whole

trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
pytestmark = pytest.mark.filterwarnings("ignore:You are using 'rollout_func'")

RECORDS = [
    {"prompt": [{"role": "user", "content": question}], "answer": answer}
    for question, answer in [("Why?", "2"), ("How deep is the sea?", "3"), ("Tide?", "4")]
]
REPLIES, LONGEST, END = 4, 9, 1
ON_CPU = {"use_cpu": True, "bf16": False, "report_to": "none", "gradient_checkpointing": False}


@pytest.fixture(scope="module", autouse=True)
def _group():
    _world.join()
    yield
    dist.destroy_process_group()


def fixed_replies():
    """Of mixed lengths. Some are cut off, and those of the second group are all alike."""
    random, replies = np.random.default_rng(0), []
    for length in (3, LONGEST, 1, 6, *[0] * REPLIES, LONGEST, 4, 2, 7):
        tokens = random.integers(4, 500, length).tolist() if length else [70, 71, 72]
        stopped = length < LONGEST
        tokens += [END] * stopped
        replies.append(Reply(tokens, random.normal(-6.7, 0.3, len(tokens)).tolist(), stopped))
    return replies


def gradients_of(stepper, sequences, step):
    found, named = {}, stepper.model.module.named_parameters
    stepper.optimizer.step = lambda: found.update(
        (name, shards.local(p.grad).cpu()) for name, p in named() if p.requires_grad
    )
    return stepper.train(sequences, 0.0, step), found


def stock_policy(llama, module, folder):
    export(module, folder, format="adapter")
    return PeftModel.from_pretrained(decode_(loaded_whole(llama, "cpu")), folder, is_trainable=True)


def assert_same_gradients(gradients, policy):
    for name, gradient in gradients.items():
        wanted = policy.get_parameter(name).grad
        assert (gradient - wanted).norm() < 1e-3 * wanted.norm(), name


GSPO = {"importance_sampling_level": "sequence", "epsilon": 3e-4, "epsilon_high": 4e-4}
# Our flags, and TRL's settings. "vllm" is the mode of its correction for the sampler.
FORMS = {
    "defaults": ("", {"vllm": "token_truncate"}),
    "no correction": ("--sampler-correction none --no-pack", {}),
    "grpo": (
        "--grpo-loss grpo --kl-beta 0.3 --temperature 0.7 --iterations 2 --clip 0.1 0.15",
        {"loss_type": "grpo", "beta": 0.3, "temperature": 0.7, "num_iterations": 2}
        | {"epsilon": 0.1, "epsilon_high": 0.15, "vllm": "token_truncate"},
    ),
    "dr-grpo": (
        "--grpo-loss dr-grpo --mask-cut-off --sampler-correction reply",
        {"loss_type": "dr_grpo", "scale_rewards": "none", "mask_truncated_completions": True}
        | {"vllm": "sequence_mask"},
    ),
    "gspo": (
        "--grpo-loss gspo --iterations 2 --sampler-correction none",
        {"loss_type": "grpo", "num_iterations": 2, **GSPO},
    ),
    "by batch": (
        "--scale-rewards batch --mask-cut-off --sampler-correction none",
        {"scale_rewards": "batch", "mask_truncated_completions": True},
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_grpos_loss_and_gradients_are_trls(llama, device, tmp_path, monkeypatch, form):
    flags, settings = FORMS[form][0], dict(FORMS[form][1])
    (tmp_path / "a.jsonl").write_text("".join(json.dumps(record) + "\n" for record in RECORDS))
    flags += f" --data {tmp_path}/a.jsonl --cache-dir {tmp_path} --seq-len 64 --batch-size 3"
    flags += f" --reward {scoring.__file__}:letters {scoring.__file__}:brevity --max-grad-norm 0"
    flags += f" --reward-weights 2 0.5 --generations {REPLIES} --max-new-tokens {LONGEST}"
    model, options = load(llama, device, *flags.split(), "--micro-batch-size", "2")
    tokenizer, replies, asked = AutoTokenizer.from_pretrained(llama), fixed_replies(), []
    monkeypatch.setattr(
        rollouts, "complete", lambda _, given, *a, **k: asked.extend(given) or replies
    )
    prompts, stepper = data.prepare(options, tokenizer), Stepper(model, options)
    with Rewards(options, prompts.columns) as rewards:
        source = rollouts.Rollouts(stepper, prompts, options, tokenizer, rewards)
        sequences, logged = source.batch(1)

    def tokens_of(record):
        return tokenizer.apply_chat_template(record["prompt"], add_generation_prompt=True)[
            "input_ids"
        ]

    rows = [next(dict(r) for r in RECORDS if tokens_of(r) == prompt) for prompt in asked]
    given = {
        "completion_ids": [r.tokens for r in replies],
        "logprobs": [r.log_probs for r in replies],
    }
    policy, correction = (
        stock_policy(llama, model.module, tmp_path / "start"),
        settings.pop("vllm", 0),
    )
    tokenizer.pad_token = tokenizer.eos_token
    settings |= {"num_generations": REPLIES, "per_device_train_batch_size": len(rows)}
    trainer = trl.GRPOTrainer(
        policy,
        [scoring.letters, scoring.brevity],
        trl.GRPOConfig(
            str(tmp_path),
            max_completion_length=LONGEST,
            reward_weights=[2, 0.5],
            **settings,
            **ON_CPU,
        ),
        train_dataset=datasets.Dataset.from_list(RECORDS),
        processing_class=tokenizer,
        rollout_func=lambda *_: {"prompt_ids": asked, **given},
    )
    policy.train()
    inputs = trainer._generate_and_score_completions(rows)
    if options.iterations > 1:
        stepper.train(sequences, 1e-6 if form == "gspo" else 1e-3, 1)  # So that some are clipped.
        sequences, _ = source.batch(2)
        export(model.module, tmp_path / "later", format="adapter")
        policy.load_adapter(tmp_path / "later", "default", is_trainable=True)
    ours, gradients = gradients_of(stepper, sequences, options.iterations)
    trainer.use_vllm, trainer.vllm_importance_sampling_mode = bool(correction), correction
    trainer.current_gradient_accumulation_steps = 1
    loss = trainer.compute_loss(policy, inputs)
    loss.backward()
    trainer.log({})
    theirs = trainer.state.log_history[-1]

    assert ours["loss"] == pytest.approx(loss.item(), rel=1e-3, abs=1e-5)
    assert_same_gradients(gradients, policy)
    names = {"reward": "reward", "reward_std": "reward_std", "length": "completions/mean_length"}
    names |= {"cut_off": "completions/clipped_ratio", "rewards/brevity": "rewards/brevity/mean"}
    for name, key in names.items():
        assert logged[name] == pytest.approx(theirs[key], rel=1e-3)
    assert 0 < ours["sampler_capped"] < 1 and 0 < ours.get("clipped", 0.5) < 1
    assert logged["equal_groups"] == pytest.approx(1 / 3)
    trained = sum(map(len, sequences))
    if options.kl_beta:
        assert trained == len(rows) and ours["kl"] == pytest.approx(theirs["kl"], rel=1e-3)
        assert ours["sampler_gap"] == pytest.approx(
            theirs["sampling/sampling_logp_difference/mean"], rel=1e-3
        )
    else:
        assert trained == 2 * REPLIES - 2 * options.mask_cut_off


@pytest.mark.parametrize(
    ("flags", "beta"),
    [
        ("--teacher-kl forward --teacher-bits 16 --temperature 2", 0.0),
        ("--generations 1", 1.0),
        slow_on_cpu("--teacher-kl reverse --teacher-bits 16 --cpu-offload --no-pack", 1.0),
    ],
)
def test_distillations_loss_and_gradients_are_trls(llama, device, tmp_path, flags, beta):
    folder = tiny.make_model(tmp_path / "teacher", "granite", hidden_size=128, logits_scaling=0.5)
    model, options = load(
        llama, device, "--teacher", str(folder), "--max-grad-norm", "0", *flags.split()
    )
    stepper, replies = Stepper(model, options, Teacher(options, model)), fixed_replies()[:4]
    samples = [
        Rollout.of([0, 9, 8, 20 + index], reply.tokens) for index, reply in enumerate(replies)
    ]
    sequences = [samples[:2], samples[2:3], samples[3:]] if options.pack else [[s] for s in samples]
    held_out, (ours, gradients) = stepper.evaluate(sequences), gradients_of(stepper, sequences, 1)

    in_16_bits = options.teacher_bits == "16"
    teacher = (
        AutoModelForCausalLM.from_pretrained(folder)
        if in_16_bits
        else decode_(loaded_whole(folder, "cpu"))
    )
    policy, tokenizer = (
        stock_policy(llama, model.module, tmp_path / "start"),
        AutoTokenizer.from_pretrained(llama),
    )
    tokenizer.pad_token = tokenizer.eos_token
    trainer = trl.DistillationTrainer(
        model=policy,
        teacher_model=teacher,
        args=trl.DistillationConfig(
            str(tmp_path), beta=beta, temperature=options.temperature, **ON_CPU
        ),
        train_dataset=datasets.Dataset.from_list(RECORDS),
        processing_class=tokenizer,
    )
    tokens = [torch.tensor(reply.tokens) for reply in replies]
    completions = torch.nn.utils.rnn.pad_sequence(tokens, batch_first=True)
    prompts = torch.tensor(np.stack([sample.ids[:4] for sample in samples])).long()
    inputs = {"prompt_ids": prompts, "prompt_mask": torch.ones_like(prompts)}
    inputs |= {"completion_ids": completions, "completion_mask": (completions > 0).long()}
    loss = trainer.compute_loss(policy.train(), inputs)
    loss.backward()
    assert [ours["loss"], held_out["loss"]] == pytest.approx([loss.item()] * 2, rel=1e-4)
    assert_same_gradients(gradients, policy)
