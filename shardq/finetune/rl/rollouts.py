"""Steps that are made of the model's own replies.

[Note: rounds] A *round* samples replies to one batch of prompts, and serves --iterations steps.
Each rank samples and scores a slice of the replies, and then all ranks hold them all. A reply's
draws follow from the seed, the round and its place in that, whichever rank makes them.
"""

from __future__ import annotations

import math
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from shardq import _world
from shardq.data import batches
from shardq.data.batches import PackedSequence, Sequences
from shardq.data.rollouts import Rollout, balance
from shardq.finetune.console import say
from shardq.finetune.rl.rewards import Answer, RewardError, Rewards
from shardq.finetune.run import watch
from shardq.finetune.run.files import Log
from shardq.finetune.run.source import Source, held_out_means
from shardq.finetune.run.step import Stepper
from shardq.finetune.settings.options import Options
from shardq.finetune.setup.data import Data
from shardq.finetune.setup.stop_tokens import reply_ends
from shardq.generation.sampler import Reply, Sampling
from shardq.hf.generate.api import complete
from shardq.objectives import grpo

_HELD_OUT_ROUND = -1


@dataclass
class Round:
    prompts: list[list[int]]  # One for each reply.
    replies: list[Reply]
    answers: list[Answer]
    logged: dict[str, float]


class Rollouts(Source):
    def __init__(
        self,
        stepper: Stepper,
        data: Data,
        options: Options,
        tokenizer: Any,
        rewards: Rewards | None,
        log: Log | None = None,
    ) -> None:
        super().__init__(stepper, data, options)
        self._tokenizer, self._rewards, self._log = tokenizer, rewards, log
        ends = reply_ends(stepper.model.module, tokenizer)
        self._stops = tuple(dict.fromkeys([*ends, *data.train.corpus.stop_tokens]))

    def batch(self, step: int) -> tuple[list[PackedSequence], dict[str, float]]:
        options, stepper = self.options, self.stepper
        number, iteration = divmod(step - 1, options.iterations)
        if iteration:
            kept = [Rollout.of(**stored) for stored in stepper.rollouts]
            return self._sequences(kept), {}
        train = self.data.train
        chosen = next(batches.step_numbers(len(train), options.batch_size, options.seed, number))
        assert options.generations
        found = self._sample(train, chosen.repeat(options.generations), number, step - 1)
        advantages = None
        if self._rewards:
            rollouts, advantages = self._with_advantages(found)
        else:
            rollouts = _plain(found)
        self._write(step, found, advantages)
        sequences = self._sequences(rollouts)
        if options.iterations > 1:
            old = stepper.passes.values_by_sample(sequences, stepper.poll)
            for rollout, values in zip((r for s in sequences for r in s), old, strict=True):
                rollout.columns[grpo.OLD] = values
            stepper.rollouts = [rollout.stored() for rollout in rollouts]
        return sequences, found.logged

    def evaluate(self, step: int) -> dict[str, float]:
        name = "reward" if self._rewards else "loss"
        return held_out_means(self.data, lambda part: self._evaluate(part, step), name)

    def _evaluate(self, prompts: Sequences, step: int) -> tuple[dict[str, float], float]:
        """With one reply each: the likeliest for a reward, and for a teacher always equal draws."""
        numbers, temperature = np.arange(len(prompts)), 0.0 if self._rewards else None
        found = self._sample(prompts, numbers, _HELD_OUT_ROUND, step, temperature)
        values = {n: v for n, v in found.logged.items() if not n.endswith(("_seconds", "entropy"))}
        if self._rewards:
            totals = self._totals(found)
            if totals.isnan().all():
                raise RewardError(
                    f"every --reward function returned None for {len(totals)} held-out records "
                    f"in a row, such as {found.answers[0].place}; check the columns that they read"
                )
            return values | self._reward_means(found), int(totals.isfinite().sum())
        sequences = self._sequences(_plain(found))
        return self.stepper.evaluate(sequences) | values, batches.count_targets(sequences)

    def _sequences(self, rollouts: Sequence[Rollout]) -> list[Any]:
        stepper = self.stepper
        return balance(
            rollouts, self.options.seq_len, stepper.passes.share.size, stepper.model.packs
        )

    def _sample(
        self,
        source: Sequences,
        numbers: np.ndarray,
        round_: int,
        step: int,
        temperature: float | None = None,
    ) -> Round:
        """A reply to each of the prompts that `numbers` name. See [Note: rounds]."""
        options, stepper, corpus = self.options, self.stepper, source.corpus
        indices = source.order[numbers]
        prompts = [corpus[index][0].tolist() for index in indices]
        # Neighbours, so that the replies to a prompt share its cache.
        places = np.array_split(np.arange(len(prompts)), _world.size())[_world.rank()].tolist()
        settings = Sampling(
            options.max_new_tokens,
            temperature=options.temperature if temperature is None else temperature,
            stop_tokens=self._stops,
            seed=(options.seed << 64) + round_,
        )

        def on_step() -> bool:
            watch.note_progress()
            return stepper.stop_is_near()

        stepper.poll()
        began, mine = time.perf_counter(), [prompts[place] for place in places]
        replies = complete(stepper.model.module, mine, settings, on_step=on_step, places=places)
        stepper.poll()  # It raises if any rank has cut its replies short.
        logged = {"generate_seconds": time.perf_counter() - began}

        answers = [
            Answer(*corpus.record(indices[place]), self._text(reply), reply.tokens)
            for place, reply in zip(places, replies, strict=True)
        ]
        metrics = []
        if self._rewards:
            began, rounds = (
                time.perf_counter(),
                math.ceil(len(self.data.train) / options.batch_size),
            )
            state = {"global_step": step, "max_steps": self.total}
            state["epoch"] = step / options.iterations / rounds  # type: ignore[assignment]
            metrics = self._rewards.score_(answers, state, stepper.poll)
            logged["reward_seconds"] = time.perf_counter() - began
        parts: list[Any] = _world.gather((replies, answers, metrics))
        replies, answers, metrics = ([x for part in parts for x in part[i]] for i in range(3))
        return Round(prompts, replies, answers, _describe(replies, metrics) | logged)

    def _text(self, reply: Reply) -> str:
        # Not every tokenizer counts its stop tokens as special.
        tokens = reply.tokens[:-1] if reply.stopped else reply.tokens
        return self._tokenizer.decode(tokens, skip_special_tokens=True)

    def _totals(self, found: Round) -> torch.Tensor:
        """Each reply's weighted sum, or NaN if no function applies."""
        rewards = torch.tensor([answer.rewards for answer in found.answers], dtype=torch.float64)
        weights = rewards.new_tensor(self.options.reward_weights or 1)
        return (rewards * weights).nansum(1).masked_fill(rewards.isnan().all(1), math.nan)

    def _reward_means(self, found: Round) -> dict[str, float]:
        """Without those that have no number behind them."""
        assert self._rewards
        totals = self._totals(found).numpy()
        columns = zip(*(answer.rewards for answer in found.answers), strict=True)
        named = {f"rewards/{n}": c for n, c in zip(self._rewards.names, columns, strict=True)}
        means = {}
        for name, values in {"reward": tuple(totals), **named}.items():
            if given := [value for value in values if not math.isnan(value)]:
                means[name] = float(np.mean(given))
                means[f"{name}_std"] = float(np.std(given, ddof=len(given) > 1))
        return means | {"unscored": float(np.isnan(totals).mean())}

    def _with_advantages(self, found: Round) -> tuple[list[Rollout], list[float]]:
        """The replies that have a gradient, and the advantages of all."""
        options, replies = self.options, found.replies
        scale = options.scale_rewards or ("none" if options.grpo_loss == "dr-grpo" else "group")
        by_group = grpo.advantages(self._totals(found).view(-1, options.generations or 1), scale)
        advantages = by_group.flatten().tolist()
        lengths = [len(r.tokens) * (r.stopped or not options.mask_cut_off) for r in replies]
        kept = [i for i, n in enumerate(lengths) if n and (advantages[i] or options.kl_beta)]
        weights = grpo.token_weights(
            options.grpo_loss, torch.tensor(lengths), options.max_new_tokens
        )
        weights = weights * sum(lengths[i] for i in kept)  # The step divides by its tokens.
        found.logged |= self._reward_means(found)
        if found.logged["unscored"] == 1:
            say("warning", "every --reward function returned None for all of a step's replies")
        found.logged["equal_groups"] = (by_group == 0).all(1).double().mean().item()

        def rollout(i: int) -> Rollout:
            columns = {grpo.ADVANTAGE: advantages[i], grpo.WEIGHT: weights[i].item()}
            sampled = {grpo.SAMPLED: replies[i].log_probs}
            return Rollout.of(found.prompts[i], replies[i].tokens, **columns, **sampled)

        return [*map(rollout, kept)], advantages

    def _write(self, step: int, found: Round, advantages: list[float] | None) -> None:
        """The replies to one prompt: the first from which there is something to learn."""
        size, lines = self.options.generations or 1, []
        first = next((i for i, value in enumerate(advantages or ()) if value), 0) // size * size
        for index in range(first, first + size):
            answer = found.answers[index]
            line = {"reply": answer.text, "stopped": found.replies[index].stopped}
            if self._rewards and advantages:
                rewards = (None if math.isnan(value) else value for value in answer.rewards)
                line["rewards"] = dict(zip(self._rewards.names, rewards, strict=True))
                line["advantage"] = advantages[index]
            lines.append(answer.extras | line)
        with _world.together():
            if self._log and _world.rank() == 0:
                about = {"record": answer.place, "prompt": answer.fields["prompt"]}
                self._log.append({"step": step, **about, "replies": lines})


def _plain(found: Round) -> list[Rollout]:
    return [Rollout.of(p, r.tokens) for p, r in zip(found.prompts, found.replies, strict=True)]


def _describe(replies: list[Reply], metrics: list[tuple[str, float]]) -> dict[str, float]:
    tokens, by_name = sum(len(reply.tokens) for reply in replies), defaultdict(list)
    for name, value in metrics:
        by_name[f"logged/{name}"].append(value)
    return {
        "length": tokens / len(replies),
        "cut_off": sum(not reply.stopped for reply in replies) / len(replies),
        # The tokens were drawn from the model, so their mean surprise estimates its entropy.
        "entropy": -sum(sum(reply.log_probs) for reply in replies) / tokens,
        **{name: sum(values) / len(values) for name, values in by_name.items()},
    }


def try_rewards(rewards: Rewards, data: Data, tokenizer: Any) -> list[str]:
    """For --dry-run: what each function gives a made-up reply to the first prompt."""
    text = "The answer is 42."
    tokens = tokenizer.encode(text, add_special_tokens=False)
    answers = [Answer(*data.train.corpus.record(0), text, tokens) for _ in range(2)]
    rewards.score_(answers, {"global_step": 0, "max_steps": 1, "epoch": 0.0}, lambda: None)
    values = ("None" if math.isnan(value) else f"{value:g}" for value in answers[0].rewards)
    return [
        f"{name} gives {value} to {text!r}, as a reply to {answers[0].place}"
        for name, value in zip(rewards.names, values, strict=True)
    ]
