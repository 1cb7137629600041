"""Continuous batching: which tokens each forward takes, and which pages hold them.

A step either prefills pieces of prompts, or decodes one token of every running sample. Pages are
given out as samples grow. When none is left, the youngest sample gives up its own and waits again,
with its reply so far as a part of its prompt.
"""

from __future__ import annotations

import math
import random
from collections import Counter, deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from shardq.format import ceil_div
from shardq.generation.cache import PAGE, Cache
from shardq.generation.sampler import Reply, Sampling

PREFILL_TOKENS = 2048
# A prefill has no CUDA graph and stalls the running samples, so it waits for a share of the slots.
_FREE_SHARE = 1 / 8


@dataclass(eq=False)
class Sample:
    index: int  # Of its prompt.
    prompt: tuple[int, ...]
    most: int  # New tokens.
    draws: random.Random  # See [Note: draws].
    reply: Reply = field(default_factory=lambda: Reply([], []))
    done: bool = False
    cached: int = 0  # Tokens.
    slot: int = 0
    pages: list[int] = field(default_factory=list)
    # Samples of the same prompt. They share its full pages, and copy the rest once it is prefilled.
    followers: list[Sample] = field(default_factory=list)

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.reply.tokens)

    def draw(self) -> float:
        return 1 - self.draws.random()

    def extend(self, token: int, log_prob: float, stop_tokens: Collection[int]) -> None:
        if self.done:  # Its caller has ended it.
            return
        if not math.isfinite(log_prob):
            raise FloatingPointError(
                f"The logits are NaN or infinite at new token {len(self.reply.tokens)} of "
                f"prompts[{self.index}]. Check the adapter's weights; in float16, try bfloat16."
            )
        self.reply.tokens.append(token)
        self.reply.log_probs.append(log_prob)
        self.reply.stopped = token in stop_tokens
        self.done = self.reply.stopped or len(self.reply.tokens) == self.most


def samples_of(
    prompts: Sequence[tuple[int, ...]],
    settings: Sampling,
    limits: Sequence[int] | None = None,
    places: Sequence[int] | None = None,
) -> list[Sample]:
    """`n` for each prompt in turn. `limits` replace `max_new_tokens`, and `places` the indices."""
    limits = limits or [settings.max_new_tokens] * len(prompts)
    each = zip(prompts, limits, places or range(len(prompts)), strict=True)
    return [
        Sample(index, prompt, most, random.Random(f"{settings.seed} {place} {number}"))
        for index, (prompt, most, place) in enumerate(each)
        for number in range(settings.n)
    ]


class Scheduler:
    def __init__(self, samples: Sequence[Sample], cache: Cache) -> None:
        self._cache = cache
        self._free_slots = list(range(cache.slots, 0, -1))
        self._free_pages = list(range(cache.pages, 0, -1))
        self._users: Counter[int] = Counter()
        self._assigned: dict[tuple[int, int], int] = {}
        self._waiting: deque[list[Sample]] = deque()
        self._prefilling: list[Sample] = []
        self._running: list[Sample] = []
        alike: dict[tuple[int, ...], list[Sample]] = {}
        for sample in samples:
            alike.setdefault(sample.prompt, []).append(sample)
        for prompt, group in alike.items():
            self._check_fit(group[0])
            size = max(min(cache.slots, cache.pages - ceil_div(len(prompt), PAGE)), 1)
            self._waiting += (group[at : at + size] for at in range(0, len(group), size))

    def next_step(self) -> tuple[list[tuple[Sample, int]], bool]:
        """Samples with their numbers of new tokens, if any are left, and whether they prefill."""
        for sample in [sample for sample in self._running if sample.done]:
            self._release(sample)
        self._admit()
        if not self._prefilling:
            self._grow()
        if not self._running:
            self._admit()  # The only sample may just have had to wait again.
        pieces, room = [], PREFILL_TOKENS
        for sample in self._prefilling:
            if count := min(sample.length - sample.cached, room):
                pieces.append((sample, count))
                room -= count
        self._cache.assign(self._assigned)
        self._assigned.clear()
        return pieces or [(sample, 1) for sample in self._running], bool(pieces)

    def advance(self, pieces: list[tuple[Sample, int]]) -> list[tuple[int, Sample]]:
        """Note a step's tokens as cached. Returns who now needs a token, from which piece."""
        ready, slots, pages = [], [], []
        for index, (sample, count) in enumerate(pieces):
            sample.cached += count
            if sample.cached < sample.length:
                continue
            ready += [(index, each) for each in (sample, *sample.followers)]
            if sample in self._prefilling:
                self._prefilling.remove(sample)
                self._running += (sample, *sample.followers)
                for follower in sample.followers:
                    follower.cached = sample.cached
                    slots.append((follower.slot, sample.slot))
                    if sample.cached % PAGE:
                        pages.append((follower.pages[-1], sample.pages[-1]))
                sample.followers = []
        self._cache.copy(slots, pages)
        return ready

    def _check_fit(self, sample: Sample) -> None:
        if sample.length > (room := self._cache.pages * PAGE):
            reply = f" with {len(sample.reply.tokens)} new ones" * bool(sample.reply.tokens)
            raise MemoryError(
                f"prompts[{sample.index}] has {sample.length} tokens{reply}, but the free memory "
                f"holds a KV cache of {room}. Shorten it, or free some memory."
            )

    def _admit(self) -> None:
        few_slots = len(self._free_slots) < _FREE_SHARE * self._cache.slots
        if few_slots and self._running and not self._prefilling:
            return
        while self._waiting:
            if not (group := [sample for sample in self._waiting[0] if not sample.done]):
                self._waiting.popleft()
                continue
            leader, *followers = group
            self._check_fit(leader)
            full, rest = divmod(leader.length, PAGE)
            # Those that run should each be able to take one more page.
            needed = full + len(group) * bool(rest) + self._cache.slots - len(self._free_slots)
            if len(group) > len(self._free_slots) or needed > len(self._free_pages):
                return
            self._waiting.popleft()
            for sample in group:
                sample.slot = self._free_slots.pop()
                for page in leader.pages[:full]:
                    self._give(sample, page)
                while len(sample.pages) * PAGE < sample.length:
                    self._give(sample, self._free_pages.pop())
            self._cache.clear(leader.slot)
            leader.followers = followers
            self._prefilling.append(leader)

    def _grow(self) -> None:
        for sample in [each for each in self._running if each.length > len(each.pages) * PAGE]:
            while sample.slot and not self._free_pages:
                self._waiting.appendleft([self._running[-1]])
                self._release(self._running[-1])
            if sample.slot:
                self._give(sample, self._free_pages.pop())

    def _give(self, sample: Sample, page: int) -> None:
        self._assigned[sample.slot, len(sample.pages)] = page
        self._users[page] += 1
        sample.pages.append(page)

    def _release(self, sample: Sample) -> None:
        self._running.remove(sample)
        self._users.subtract(sample.pages)
        self._free_pages += (page for page in sample.pages if not self._users[page])
        self._free_slots.append(sample.slot)
        sample.slot, sample.cached, sample.pages = 0, 0, []
