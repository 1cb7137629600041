"""Every private torch API that the tensor depends on."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves, tree_map_only

T = TypeVar("T", bound=Tensor)

NoSubclassFunctions = torch._C.DisableTorchFunctionSubclass
is_view = Tensor._is_view


def transforms_active() -> bool:
    """Whether forward-mode autograd, or one of torch.func's transforms, is running."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def inside_autocast() -> bool:
    """True also while autocast casts an argument, when `is_autocast_enabled` is not."""
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting() > 0


def local_part(tensor: Tensor) -> Tensor:
    """A DTensor's shard, without the cost of `to_local`; any other tensor as it is."""
    return tensor if type(tensor).__name__ != "DTensor" else tensor._local_tensor  # type: ignore[attr-defined]


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Tensor]:
    """`function.apply` without its Python preamble, which only those transforms need."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def make_wrapper(
    cls: type[T],
    shape: Sequence[int],
    strides: Sequence[int] | None,
    dtype: torch.dtype,
    device: torch.device,
) -> T:
    """A tensor with metadata and no storage of its own."""
    return Tensor._make_wrapper_subclass(cls, shape, strides, dtype=dtype, device=device)  # type: ignore[return-value]


def wraps_others(kind: type) -> bool:
    """Whether tensors of this class hold others, and so must handle an operation first."""
    return kind.__name__ in ("DTensor", "NestedTensor", "AsyncCollectiveTensor")


def map_instances(kind: type[T], function: Callable[[T], Any], tree: Any) -> Any:
    return tree_map_only(kind, function, tree)


def instances(kind: type[T], tree: Any) -> list[T]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, kind)]


def aliased_arguments(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that an operator writes to or returns a view of."""
    return [
        args[position] if position < len(args) else kwargs.get(argument.name)
        for position, argument in enumerate(operator._schema.arguments)
        if argument.alias_info is not None
    ]


def _calling_frame(function: str, module_prefix: str, depth: int) -> Any:
    frame: Any = sys._getframe(3)
    while frame is not None and depth:
        if frame.f_code.co_name == function and frame.f_globals["__name__"].startswith(
            module_prefix
        ):
            return frame
        frame, depth = frame.f_back, depth - 1
    return None


def called_by_state_dict_broadcast() -> bool:
    """Whether `set_model_state_dict(broadcast_from_rank0=True)` is describing its tensors."""
    return _calling_frame("_broadcast_state_dict", "torch.distributed", depth=3) is not None


class FSDPPlan(NamedTuple):
    shard_dim: int
    padded_length: int
    reshards_to_subgroup: bool


def calling_fsdp_plan() -> FSDPPlan | None:
    """How the FSDP2 parameter that is calling `fsdp_pre_all_gather` is sharded.

    The hook's arguments do not say, and a shard's own shape or storage cannot tell: offloading,
    `assign=True` and tensor parallelism each break one such guess.
    """
    frame = _calling_frame("all_gather_inputs", "torch.distributed.fsdp", depth=6)
    if frame is None:
        return None
    param = frame.f_locals["self"]
    after_forward = param.post_forward_mesh_info
    return FSDPPlan(
        param.fsdp_placement.dim,
        param.padded_sharded_param_size[0],
        after_forward is not None
        and after_forward.shard_mesh_size != param.mesh_info.shard_mesh_size,
    )


def distributed_operator(name: str) -> Any:
    """The operator "namespace.name" that a collective dispatches to."""
    import torch.distributed._functional_collectives  # registers some of them

    namespace, operator = name.split(".")
    return getattr(getattr(torch.ops, namespace), operator).default


def resolve_group(group: Any) -> Any:
    """The process group that an operator's argument names."""
    if isinstance(group, str):
        return torch.distributed.distributed_c10d._resolve_process_group(group)  # type: ignore[arg-type]
    return group
