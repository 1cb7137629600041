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
from shardq.hf.families.table import family_of
from shardq.hf.generate.method import use_engine_
from shardq.hf.load.build import block_places
from shardq.hf.optimize.calls import is_cache
from shardq.hf.optimize.experts import unshare_config_, use_grouped_experts_
from shardq.hf.optimize.fast_path import FastPath
from shardq.hf.optimize.linears import Products, WeightWatch, fuse_linears_
from shardq.hf.optimize.loss import ChunkedLoss, use_chunked_loss_
from shardq.hf.optimize.stack import Stack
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
    products: Products
    fast_path: str  # Which blocks are on it, or why none is.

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
        compile: Whether to replay the fast path's blocks from CUDA graphs, and compile those of
            other families. None does so where it pays.
        compute: "int8" runs the frozen weights' products in 8 bits while training.
    """
    base = tree.base_model(model) if isinstance(model, nn.Module) else model
    _check(base, activations, compile, compute)
    products = Products(int8=compute == "int8")
    fuse_linears_(base, products)
    unshare_config_(base)
    use_grouped_experts_(base)
    use_row_lookup_(base)
    watch = WeightWatch(base, products) if compute else None
    has_head = base.get_output_embeddings() is not None and not base.config.is_encoder_decoder
    loss = use_chunked_loss_(base) if has_head and base.can_generate() else None

    if loss is not None:  # PEFT's CPT computes its loss again from the logits.
        config = getattr(torch_internals.unwrap(model), "active_peft_config", None)
        loss.skips_logits = getattr(config, "peft_type", None) != "CPT"

    use_engine_(base)
    runners, summary = [], "off: it has no blocks"
    for index, (owner, stack) in enumerate(_stacks(base)):
        is_main = index == 0
        fast_path = None
        if is_main:
            earlier = getattr(getattr(owner, "_shardq_stack", None), "fast_path", None)
            fast_path = FastPath(owner, stack, products, earlier)
            summary = fast_path.summary()
        # The measurements of "auto" and of the graphs follow one stack on one device.
        measured = is_main and len({p.device for block in stack for p in block.parameters()}) == 1
        settings = BlockSettings(
            activations="recompute" if activations == "auto" and not measured else activations,
            graphs=compile if measured and fast_path and not fast_path.off else False,
            compile=is_main and summary.startswith("off") and _compiles(base, compile, compute),
            compile_is_optional=compile is None,
            has_dropout=any(map(_drops, stack[0].modules())),
            is_state=is_cache,
        )
        blocks = [torch_internals.unwrap(block) for block in stack]
        runners.append(BlockRunner(blocks, settings, Gathers(model, stack)))
        Stack(runners[-1], fast_path, products, watch, loss, base).install(owner)
    gather_into_shared_memory(model)
    if not (runners or hasattr(base, "_shardq_optimized")):
        warnings.warn(
            f"shardq finds no transformer blocks in {type(base).__name__}, so all its activations "
            "are kept.",
            stacklevel=2,
        )
    base._shardq_optimized = Optimized(runners, loss, products, summary)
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
    """Each list of blocks with the module that runs it: the text model's, or the largest, first."""
    lists: dict[nn.Module, list[nn.Module]] = {}
    for parent, index in block_places(base):
        lists.setdefault(parent, []).append(parent[index])
    stacks = [(m, lists[child]) for m in base.modules() for child in m.children() if child in lists]
    stacks.sort(key=lambda stack: -sum(p.numel() for block in stack[1] for p in block.parameters()))
    return sorted(stacks, key=lambda stack: family_of(stack[0]) is None)


def _compiles(base: Any, wanted: bool | None, compute: str | None) -> bool:
    # Offloaded or not yet moved, the weights do not say where the model will run.
    gpu = torch.cuda.is_available() and has_triton(torch.device("cuda"), torch.bfloat16)
    if wanted is False:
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
