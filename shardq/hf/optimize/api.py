"""`optimize_`: the fast training step, for any trainer."""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from typing import Any, Literal, TypeVar, get_args

import torch
from torch import nn
from transformers import PreTrainedModel

from shardq._compat import torch_internals
from shardq.hf import tree
from shardq.hf.load.build import block_places
from shardq.hf.optimize import attention, fused
from shardq.hf.optimize.calls import by_keyword, drop_default_cache, is_cache
from shardq.hf.optimize.experts import use_grouped_experts_
from shardq.hf.optimize.loss import ChunkedLoss, use_chunked_loss_
from shardq.hf.optimize.projections import WeightWatch
from shardq.hf.optimize.recipes import recipe_of
from shardq.hf.optimize.token_rows import use_row_lookup_
from shardq.kernels.step import has_triton
from shardq.tensor.nf4 import NF4Tensor
from shardq.training.blocks import Activations, BlockRunner, BlockSettings
from shardq.training.gathers import Gathers, gather_into_shared_memory

Model = TypeVar("Model", bound=nn.Module)

# Narrower blocks take too little time for compiling to be earned back in an ordinary run.
_COMPILED_WIDTH = 2048


@dataclass
class Optimized:
    """What `optimize_` made of a model."""

    runners: list[BlockRunner]
    loss: ChunkedLoss | None
    blocks_are_fused: bool

    @property
    def compiled(self) -> bool:
        return any(runner.settings.compile for runner in self.runners)


def optimize_(
    model: Model,
    *,
    activations: Activations = "auto",
    compile: bool | None = None,
    compute: Literal["int8"] | None = None,
) -> Model:
    """Make a transformers or PEFT model train faster and in less memory, and return it.

    Call it before or after `fully_shard`, and again to change the settings. Parameters keep their
    names. With `labels` and gradients on, the output has a `loss` but no `logits`.

    Args:
        activations: "keep" them for backward; "recompute" them from each block's input; also
            "offload" that input to the host; or, with "auto", keep as many as the GPU has room for.
        compile: Whether to replay fused blocks from CUDA graphs, and compile other blocks.
            None does so where it pays.
        compute: "int8" runs the frozen weights' products in 8 bits while training.
    """
    base = tree.base_model(model) if isinstance(model, nn.Module) else model
    _check(base, activations, compile, compute)
    fused.fuse_(base, int8=compute == "int8")
    use_grouped_experts_(base)
    use_row_lookup_(base)
    watch = WeightWatch(base) if compute else None
    attention.use_packed_attention_(base)
    has_head = base.get_output_embeddings() is not None and not base.config.is_encoder_decoder
    loss = use_chunked_loss_(base) if has_head and base.can_generate() else None

    stacks = _stacks(base)
    blocks = [torch_internals.unwrap(block) for _, stack in stacks for block in stack]
    all_fused = bool(blocks) and all(map(fused.is_fused, blocks))
    compiles = _compiles(base, compile, compute, all_fused)
    runners = []
    for index, (owner, stack) in enumerate(stacks):
        # The measurements of "auto" follow one stack on one device.
        devices = {p.device for block in stack for p in block.parameters()}
        measured = index == 0 and len(devices) == 1
        own = "recompute" if activations == "auto" and not measured else activations
        describe = recipe_of if measured and compile is not False else None
        settings = BlockSettings(
            activations=own,
            compile=compiles and index == 0,
            compile_is_optional=compile is None,
            has_dropout=any(map(_drops, stack[0].modules())),
            is_state=is_cache,
            describe=describe,
        )
        inner = [torch_internals.unwrap(block) for block in stack]
        runners.append(BlockRunner(inner, settings, Gathers(model, stack)))
        if not hasattr(owner, "_shardq_stack"):
            owner.register_forward_pre_hook(_before_stack, with_kwargs=True)
        owner._shardq_stack = runners[-1], watch, loss
    gather_into_shared_memory(model)
    if not hasattr(base, "_shardq_optimized"):
        _say_what_stays(base, bool(stacks))
    base._shardq_optimized = Optimized(runners, loss, all_fused)
    return model


def optimized_parts(model: nn.Module) -> Optimized:
    return tree.base_model(model)._shardq_optimized


def _check(base: Any, activations: Any, compile: Any, compute: Any) -> None:
    if not isinstance(base, PreTrainedModel):
        raise TypeError(
            f"optimize_ takes a transformers or PEFT model, not a {type(base).__name__}. "
            "Pass the model inside it."
        )
    if activations not in get_args(Activations):
        choices = ", ".join(map(repr, get_args(Activations)))
        raise ValueError(f"activations is {activations!r}; use one of {choices}.")
    if not (compile is None or isinstance(compile, bool)):
        raise ValueError(f"compile is {compile!r}; use True, False or None.")
    if compute not in (None, "int8"):
        raise ValueError(f"compute is {compute!r}; use None or 'int8'.")
    weights = (m.weight for m in base.modules() if type(m) is nn.Linear)
    if compute and not any(isinstance(torch_internals.local_part(w), NF4Tensor) for w in weights):
        raise ValueError(
            "compute='int8' needs nn.Linear layers with NF4 weights, and this model has none. "
            "Quantize it first, or leave compute out."
        )


def _stacks(base: nn.Module) -> list[tuple[Any, list[nn.Module]]]:
    """Each list of blocks with the module that runs it, the largest first."""
    lists: dict[nn.Module, list[nn.Module]] = {}
    for parent, index in block_places(base):
        lists.setdefault(parent, []).append(parent[index])
    stacks = [(m, lists[child]) for m in base.modules() for child in m.children() if child in lists]
    return sorted(stacks, key=lambda s: -sum(p.numel() for b in s[1] for p in b.parameters()))


def _compiles(base: Any, wanted: bool | None, compute: str | None, all_fused: bool) -> bool:
    # Offloaded or not yet moved, the weights do not say where the model will run.
    gpu = torch.cuda.is_available() and has_triton(torch.device("cuda"), torch.bfloat16)
    if wanted is False or (all_fused and gpu and base.dtype != torch.float32):
        return False
    if compute:
        if wanted:
            warnings.warn("With compute='int8', shardq does not compile the blocks.", stacklevel=3)
        return False
    has_experts = any(type(module).__name__.endswith("Experts") for module in base.modules())
    wide = getattr(base.config.get_text_config(), "hidden_size", 0) >= _COMPILED_WIDTH
    return wanted or (gpu and wide and not has_experts)


def _drops(module: nn.Module) -> bool:
    """Attention layers hold their rate as a number."""
    rates = (value for name, value in vars(module).items() if "drop" in name)
    return (isinstance(module, nn.Dropout) and module.p > 0) or any(
        type(r) is float and r > 0 for r in rates
    )


def _say_what_stays(base: Any, has_blocks: bool) -> None:
    if not has_blocks:
        warnings.warn(
            f"shardq finds no transformer blocks in {type(base).__name__}, so all its activations "
            "are kept.",
            stacklevel=3,
        )
    if attention.attention_name(base.config) == "sdpa":
        warnings.warn(
            f"shardq leaves attention in a {base.config.model_type} model to transformers, which "
            "builds a mask for padded and packed batches.",
            stacklevel=3,
        )


def _before_stack(owner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    runner, watch, loss = owner._shardq_stack
    for block in runner.blocks:
        if getattr(block, "gradient_checkpointing", False):  # Trainers turn it on by default.
            block.gradient_checkpointing = False
    if torch.compiler.is_compiling():
        return args, kwargs
    kwargs = by_keyword(owner, args, kwargs)
    if owner.training:
        drop_default_cache(owner, kwargs)
    runner.gathers.prepare()
    # Weights that stay gathered within a step look new, but cannot have changed.
    if watch and (owner.training or torch.is_grad_enabled()) and not runner.gathers.held_over_bytes:
        watch.forget_changed_weights()
    call, maskless = loss and loss.running, False
    if kwargs.get("use_cache") is False and not any(map(is_cache, kwargs.values())):
        reads_padding = call is None or call.reads_padding
        maskless = hasattr(owner, "config") and attention.replace_mask(
            owner.config, kwargs, reads_padding, runner.settings.compile
        )
    runner.kind_of_pass = call is not None, maskless
    return (), kwargs
