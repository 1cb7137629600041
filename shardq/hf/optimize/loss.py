"""A causal language model's loss without its whole logits.

The model's own `forward` still runs, so it adds a router's auxiliary loss and whatever else it
adds. For one call, its head takes the targets' log-probabilities in chunks and hands on a single
position of made-up logits, and its `loss_function` sums the log-probabilities. That happens inside
the head because FSDP2 has the head's weight gathered only there.

[Note: per-token values] A call may pass `per_token`, a function of the targets' logits. The
output's `logits` are then its values, one for each target in order, for the caller's own loss.
"""

from __future__ import annotations

import functools
import warnings
from contextlib import ExitStack
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from peft.tuners.trainable_tokens import TrainableTokensLayer
from peft.utils.other import ModulesToSaveWrapper, TrainableTokensWrapper
from torch import Tensor, nn
from transformers.loss.loss_utils import ForCausalLMLoss

from shardq._compat import module_internals, torch_internals
from shardq.hf import tree
from shardq.hf.optimize.calls import (
    by_keyword,
    drop_default_cache,
    has_stock_forward,
    replace_forward,
    replacing_forward,
)
from shardq.hf.optimize.token_rows import trained_rows
from shardq.nn.loss import LogitRule, Logits, PerToken, token_log_probs

_IGNORED = -100
# The made-up logits span this range on both sides, wide enough to show any cap.
_REACH = 1000.0


def rule_of(model: Any) -> LogitRule:
    """Some models copy a setting from their config when they are built, and then read the copy."""
    config = model.config.get_text_config()

    def setting(*names: str) -> Any:
        values = (vars(model).get(name, getattr(config, name, None)) for name in names)
        return next(filter(None, values), None)

    scale = (setting("logit_scale") or 1.0) * (setting("lm_head_multiplier") or 1.0)
    cap = setting("final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap")
    return LogitRule(scale / (setting("logits_scaling") or 1.0), cap)


def _linears_of(head: nn.Module | None) -> list[Any]:
    """The plain layers of which one is the head: PEFT may hold a trained copy beside it."""
    layers: list[Any] = [head]
    if isinstance(head, TrainableTokensWrapper):
        layer: Any = head.token_adapter
        return [layer] if _linears_of(layer.base_layer) == [layer.base_layer] else []
    if isinstance(head, ModulesToSaveWrapper):
        layers = [head.original_module, *head.modules_to_save.values()]
    plain = all(
        isinstance(layer, nn.Linear)
        and tree.plain_class(layer) is nn.Linear
        and ("forward" not in vars(layer) or hasattr(layer, "_shardq_products"))
        for layer in layers
    )
    return layers if plain else []


def _has_foreign_hook(layer: nn.Module) -> bool:
    return not all(map(module_internals.is_machinery, torch_internals.forward_hooks_of(layer)))


def _targets_of(kwargs: dict[str, Any]) -> tuple[Tensor, int]:
    """What each position should predict, and the value that stands for nothing."""
    ignored, targets = kwargs.get("ignore_index", _IGNORED), kwargs.get("shift_labels")
    if targets is None:
        targets = F.pad(kwargs["labels"], (0, 1), value=ignored)[..., 1:]
    return targets, ignored


def _is_packed(kwargs: dict[str, Any]) -> bool:
    """Whether positions restart. transformers keeps such samples apart only without a cache."""
    positions = kwargs.get("position_ids")
    if positions is None or positions.dim() != 2 or kwargs.get("attention_mask") is not None:
        return False
    return bool((positions.diff() != 1).any())


def _at_targets(values_of: Any, hidden: Tensor, call: _Call) -> Tensor:
    if hidden.shape[:-1].numel() != call.labels.numel():
        raise ValueError(
            f"The head got {tuple(hidden.shape[:-1])} positions, but the labels have shape "
            f"{tuple(call.labels.shape)}. Give one label for each token."
        )
    sources, targets = call.sources.to(hidden.device), call.targets.to(hidden.device)
    return values_of(hidden.flatten(0, -2).index_select(0, sources), targets)


class _Call:
    """One forward, with the head and the loss function taken over."""

    def __init__(
        self,
        kwargs: dict[str, Any],
        rule: LogitRule,
        reach: float = _REACH,
        per_token: PerToken | None = None,
    ) -> None:
        self.per_token, self.reach = per_token, reach
        self.kwargs, self.labels, self.rule = kwargs, kwargs["labels"], rule
        targets, ignored = _targets_of(kwargs)
        # Found now, since it waits for the GPU, which has nothing queued yet.
        self.sources = (targets.flatten() != ignored).nonzero().flatten()
        self.targets = targets.flatten()[self.sources]
        self.at_targets = _at_targets  # Context parallelism replaces it, to score its own tokens.
        self.values: list[Tensor] = []
        self.reworked: list[Tensor] = []  # The made-up logits, as the loss function got them.

    def run(self, model: Any, forward: Any) -> Any:
        head = model.get_output_embeddings()
        with ExitStack() as undo:
            for layer in _linears_of(head):
                undo.enter_context(replacing_forward(layer, functools.partial(self._head, layer)))
            # After FSDP2's hook, which has to see a trained head's real output.
            undo.enter_context(head.register_forward_hook(lambda *_: self.made_up.clone()))
            undo.callback(setattr, model, "loss_function", model.loss_function)
            model.loss_function = self._loss
            return forward(**self.kwargs | {"return_dict": True})

    def _head(self, layer: Any, hidden: Tensor) -> Tensor:
        weight, bias = layer.weight, layer.bias
        rows = trained_rows(layer) if isinstance(layer, TrainableTokensLayer) else None

        def values_of(scored: Tensor, targets: Tensor) -> Tensor:
            logits = Logits(scored, weight, bias, self.rule, rows)
            return (self.per_token or token_log_probs)(logits, targets)

        self.values.append(self.at_targets(values_of, hidden, self))
        ramp = torch.linspace(-1, 1, layer.out_features, device=hidden.device).view(1, 1, -1)
        self.made_up = self.reach * ramp**3
        trained = any(t is not None and t.requires_grad for t in (weight, bias, *(rows or ())))
        # FSDP2 gathers a head again for the backward of whatever it returns.
        return self.values[-1] if trained else self.made_up

    def _loss(self, logits: Tensor, labels: Tensor, *_: Any, **options: Any) -> Tensor:
        shifted = options.get("shift_labels")
        shifts_alike = labels is self.labels and (
            shifted is None or shifted is self.kwargs.get("shift_labels")
        )
        self.reworked.append(logits if shifts_alike else logits[..., :0])
        count = self.kwargs.get("num_items_in_batch")
        count = len(self.targets) if count is None else count
        total = -self.values[-1].sum()
        return total / (count.to(total.device) if isinstance(count, Tensor) else count)

    def went_as_planned(self) -> bool:
        """Whether the head ran once, and the loss got our labels and all of the logits."""
        shapes = [logits.shape for logits in self.reworked]
        return len(self.values) == 1 and shapes == [self.made_up.shape]


class ChunkedLoss:
    def __init__(self, model: Any) -> None:
        self.serves: dict[LogitRule, bool] = {}  # Known after the first call with labels.
        self.running: _Call | None = None
        self.scored: Tensor | None = None  # During a call with labels, the positions with a target.
        self.skips_logits = True  # Unless a call says otherwise.
        self._warned = False
        self._inner = vars(model).get("forward")

    def forward(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        stock = self._inner or MethodType(type(model).forward, model)
        skip_logits = kwargs.pop("skip_logits", None if self.skips_logits else False)
        per_token = kwargs.pop("per_token", None)  # See [Note: per-token values].
        skip_logits = True if per_token else skip_logits
        if args:
            kwargs = by_keyword(model, args, kwargs)
        labels = kwargs.get("labels")
        # In evaluation, a caller may carry the cache from one piece of a text to the next.
        if model.training or (
            labels is not None and (torch.is_grad_enabled() or _is_packed(kwargs))
        ):
            drop_default_cache(model, kwargs)
        if labels is None or torch.compiler.is_compiling():
            return stock(**kwargs)
        kept, rule = kwargs.get("logits_to_keep"), rule_of(model)
        is_chunked = (
            (torch.is_grad_enabled() if skip_logits is None else skip_logits)
            and not (isinstance(kept, Tensor) or kept)
            and self._can_serve(model, stock, rule, labels.device)
        )
        targets, ignored = _targets_of(kwargs)
        self.scored = targets != ignored
        try:
            if is_chunked:
                return self._run(model, stock, _Call(kwargs, rule, per_token=per_token))
            if per_token:
                raise ValueError(f"{type(model).__name__} needs whole logits; omit per_token.")
            return stock(**kwargs)
        finally:
            self.scored = self.running = None

    def _run(self, model: Any, stock: Any, call: _Call) -> Any:
        kwargs = call.kwargs
        words = _linears_of(model.get_output_embeddings())[0].out_features
        if len(wrong := call.targets[(call.targets < 0) | (call.targets >= words)]):
            raise ValueError(
                f"labels holds {wrong[0].item()}, but the model has {words} tokens. "
                f"Use {_targets_of(kwargs)[1]} for positions with no loss."
            )
        self.running = call
        output = call.run(model, stock)
        if not call.went_as_planned():
            raise RuntimeError(
                f"{type(model).__name__} changed the labels or ran its head in a way that the "
                "chunked loss does not follow. Pass skip_logits=False."
            )
        if call.per_token:
            return type(output)(**{**output, "logits": call.values[0]})
        if kwargs.get("return_dict") is False:
            return tuple(None if name == "logits" else value for name, value in output.items())
        return type(output)(**{name: value for name, value in output.items() if name != "logits"})

    def _can_serve(self, model: Any, stock: Any, rule: LogitRule, device: torch.device) -> bool:
        head = model.get_output_embeddings()
        if not _linears_of(head):
            return self._give_way("its output head is not a plain linear layer")
        if any(map(_has_foreign_hook, (head, *_linears_of(head)))):
            return self._give_way("a hook reads its output head's logits")
        if model.loss_function is not ForCausalLMLoss:
            return self._give_way("it has a loss function of its own")
        if rule not in self.serves:
            with module_internals.only_hooks(model, module_internals.is_machinery):
                self.serves[rule] = self._probe(model, stock, rule, device)
        reason = "it reworks its logits or labels in a way of its own"
        return self.serves[rule] or self._give_way(reason)

    def _give_way(self, reason: str) -> bool:
        if not self._warned:
            warnings.warn(
                f"shardq leaves this model's loss as it is, with whole logits: {reason}.",
                stacklevel=1,
            )
        self._warned = True
        return False

    @torch.no_grad()
    def _probe(self, model: Any, stock: Any, rule: LogitRule, device: torch.device) -> bool:
        """Whether the model does to made-up logits just what `rule` says, and scores no more."""
        tokens, losses = torch.tensor([[1, 2]], device=device), []
        inputs = {"input_ids": tokens, "labels": tokens, "use_cache": False}
        for reach in (_REACH, 1.0):
            call = _Call(inputs, rule, reach)
            with torch.random.fork_rng([device] if device.type == "cuda" else []):
                try:
                    losses.append(call.run(model, stock).loss)
                except (torch.OutOfMemoryError, torch.AcceleratorError):
                    raise
                except (ValueError, RuntimeError, IndexError, TypeError):
                    return False  # It works on the logits itself, and one position does not fit.
            if not call.went_as_planned() or not torch.allclose(
                call.reworked[0].float(), rule.apply(call.made_up), rtol=1e-4, atol=1e-6
            ):
                return False
        # A term such as a z-loss would differ by far more than rounding can.
        return torch.allclose(losses[0], losses[1], rtol=1e-2)


def use_chunked_loss_(model: Any) -> ChunkedLoss:
    if has_stock_forward(model) or not hasattr(model, "_shardq_loss"):
        model._shardq_loss = ChunkedLoss(model)

        # Trainers and `generate` read the signature. PEFT may call it directly, around any hook.
        @functools.wraps(type(model).forward)
        def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
            return self._shardq_loss.forward(self, *args, **kwargs)

        replace_forward(model, forward)
    return model._shardq_loss
