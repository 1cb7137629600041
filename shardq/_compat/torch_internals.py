"""Every private torch API that shardq uses. Importing this never fails for a renamed one."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from shardq._compat.lookup import find

T = TypeVar("T", bound=Tensor)

# Tensor subclasses and autograd

NoSubclassFunctions = find("torch:_C.DisableTorchFunctionSubclass")
is_view = find("torch:Tensor._is_view")
map_instances = find("torch.utils._pytree:tree_map_only")
allocate_on_current_gpu = find("torch:_C._dynamo.guards._empty_strided_cuda")
# These loop in C++, which matters with hundreds of small tensors.
flatten = find("torch._utils:_flatten_dense_tensors")
unflatten = find("torch._utils:_unflatten_dense_tensors")
# C++ that no handler sees, such as `to_dlpack`, then raises instead of handing out a null pointer.
forbid_data_pointer = find("torch:_C._set_throw_on_mutable_data_ptr") or (lambda tensor: None)
_unsafe_view = find("torch:ops.aten._unsafe_view") or Tensor.view
_leaves = find("torch.utils._pytree:tree_leaves")
_make_wrapper = find("torch:Tensor._make_wrapper_subclass")
_functorch_active = find("torch:_C._are_functorch_transforms_active")
_dispatch_modes = find("torch:_C._len_torch_dispatch_stack")
_jit_tracing = find("torch:_C._is_tracing")
# The number of the backward that this thread is running, or -1.
backward_number = find("torch:_C._current_graph_task_id") or (lambda: -1)
# Whether that backward was called with `retain_graph`.
retains_graph = find("torch:_C._autograd._get_current_graph_task_keep_graph") or (lambda: True)


def disowned(view: Tensor) -> Tensor:
    """The same memory, as a tensor that is no view. Nothing else may use the memory from now on."""
    return _unsafe_view(view, view.shape)


def transforms_active() -> bool:
    """Whether forward-mode autograd, or one of torch.func's transforms, is running."""
    return _functorch_active() or forward_ad._current_level >= 0


def operators_are_watched() -> bool:
    """Whether a tracer or dispatch mode is recording operators; it cannot see a raw launch."""
    return _dispatch_modes() > 0 or _jit_tracing()


def inside_autocast() -> bool:
    """True also while autocast casts an argument, when `is_autocast_enabled` is not."""
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting() > 0


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its Python preamble, which only those transforms need."""
    return getattr(super(torch.autograd.Function, function), "apply", function.apply)


def after_backward(callback: Callable[[], None]) -> None:
    """From inside a backward, have `callback` run once all of it is queued."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def version_of(tensor: Tensor) -> int:
    """A count of the tensor's changes in place. Inference tensors keep none."""
    return 0 if tensor.is_inference() else tensor._version


def make_wrapper(
    cls: type[T],
    shape: Sequence[int],
    strides: Sequence[int] | None,
    dtype: torch.dtype,
    device: torch.device,
) -> T:
    """A tensor with metadata and no storage of its own."""
    return _make_wrapper(cls, shape, strides, dtype=dtype, device=device)


def wraps_others(kind: type) -> bool:
    """Whether tensors of this class hold others, and so must handle an operation first."""
    return kind.__name__ in ("DTensor", "NestedTensor", "AsyncCollectiveTensor")


def instances(kind: type[T], tree: Any) -> list[T]:
    return [leaf for leaf in _leaves(tree) if isinstance(leaf, kind)]


def aliased_arguments(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that an operator writes to or returns a view of."""
    return [
        args[position] if position < len(args) else kwargs.get(argument.name)
        for position, argument in enumerate(operator._schema.arguments)
        if argument.alias_info is not None
    ]


def operator(name: str) -> Any:
    """The operator "namespace.name"."""
    return find(f"torch:ops.{name}.default")


to_copy = operator("aten._to_copy")
pin_memory = operator("aten._pin_memory")
unsafe_view = operator("aten._unsafe_view")
copy_each = operator("aten._foreach_copy_")
grouped_mm = operator("aten._grouped_mm")

# Modules

# The children under which torch.compile and checkpoint_wrapper keep the module they wrap.
WRAPPED_AS = ("_orig_mod", "_checkpoint_wrapped_module")


def unwrap(module: nn.Module) -> Any:
    """`module` without what DDP, torch.compile or checkpoint_wrapper put around it."""
    if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return unwrap(module.module)
    inner = (unwrap(child) for name, child in module.named_children() if name in WRAPPED_AS)
    return next(inner, module)


def plain_name(name: str) -> str:
    """A dotted name without the parts that torch.compile and checkpoint_wrapper add."""
    return ".".join(part for part in name.split(".") if part not in WRAPPED_AS)


def parameters_of(module: nn.Module) -> dict[str, Any]:
    """The dictionary itself in which a module holds its own parameters."""
    return module._parameters


def children_of(module: nn.Module) -> dict[str, Any]:
    """The dictionary itself in which a module holds its children."""
    return module._modules


def forward_hooks_of(module: nn.Module) -> list[Any]:
    return list(module._forward_hooks.values())


def transient_buffers(module: nn.Module) -> dict[str, Tensor]:
    """The module's own buffers that no checkpoint holds."""
    buffers = module.named_buffers(recurse=False, remove_duplicate=False)
    return {name: value for name, value in buffers if name in module._non_persistent_buffers_set}


def convert_tensors(model: nn.Module, convert: Callable[[Tensor], Tensor]) -> None:
    """What `to` does. FSDP2 overrides it to adopt the new shards, and to pin offloaded ones."""
    model._apply(convert)


# Collectives, DTensor and FSDP2


def local_part(tensor: Tensor) -> Tensor:
    """A DTensor's shard, without the cost of `to_local`; any other tensor as it is."""
    return tensor if type(tensor).__name__ != "DTensor" else tensor._local_tensor  # type: ignore[attr-defined]


def is_strided(placement: Any) -> bool:
    """Whether this is FSDP2's cut of a dimension that a later mesh dimension had cut first."""
    return type(placement).__name__ == "_StridedShard"


def shard_offsets(dtensor: Any) -> tuple[int, ...]:
    """Where this rank's shard starts, asked the way DCP asks."""
    return tuple(dtensor.__create_chunk_list__()[0].offsets)


def called_by_state_dict_broadcast() -> bool:
    """Whether `set_model_state_dict(broadcast_from_rank0=True)` is describing its tensors."""
    frame: Any = sys._getframe(2)
    for _ in range(3):
        if frame is None:
            break
        if frame.f_code.co_name == "_broadcast_state_dict":
            return frame.f_globals["__name__"].startswith("torch.distributed")
        frame = frame.f_back
    return False


def distributed_operator(name: str) -> Any:
    """The operator "namespace.name" that a collective dispatches to."""
    find("torch.distributed._functional_collectives:")  # Importing it registers some of them.
    return operator(name)


def resolve_group(group: Any) -> Any:
    """The process group that an operator's argument names."""
    if isinstance(group, str):
        return find("torch.distributed.distributed_c10d:_resolve_process_group")(group)
    return group


def _fsdp_groups(state: Any) -> list[Any]:
    groups = getattr(state, "_fsdp_param_groups", None)
    return groups or list(filter(None, [getattr(state, "_fsdp_param_group", None)]))


def _module_states() -> list[Any]:
    references = find("torch.distributed._composable_state:_module_state_mapping") or {}
    return [reference() for reference in list(references.values())]


def fsdp_gather_streams() -> set[Any]:
    """The streams of every sharded model's all-gathers. None are found where torch has changed."""
    contexts = (getattr(state, "_comm_ctx", None) for state in _module_states())
    return {getattr(context, "all_gather_stream", None) for context in contexts} - {None}


def fsdp_plans(module: nn.Module, kind: type) -> list[tuple[int, bool]]:
    """(Shard dimension, whether it reshards to a subgroup) for `module`'s parameters of `kind`.

    This serves error messages only, so it finds nothing where torch has changed.
    """
    try:
        return [
            (
                param.fsdp_placement.dim,
                param.post_forward_mesh_info is not None
                and param.post_forward_mesh_info.shard_mesh_size != param.mesh_info.shard_mesh_size,
            )
            for state in _module_states()
            for group in _fsdp_groups(state)
            for param in group.fsdp_params
            if param._module_info.module is module
            and isinstance(local_part(param.sharded_param), kind)
        ]
    except (AttributeError, TypeError):
        return []


def is_under_fsdp(module: nn.Module) -> bool:
    """Whether `fully_shard` was called on it, or on a module around it."""
    return bool(getattr(module, "_is_fsdp_managed_module", False))


def reduces_gradients(model: nn.Module) -> bool:
    """False after FSDP2's `set_requires_gradient_sync(False)`, which has no getter."""
    states = (m._get_fsdp_state() for m in model.modules() if hasattr(m, "_get_fsdp_state"))  # type: ignore[operator]
    return next((group.reduce_grads for state in states for group in _fsdp_groups(state)), True)


def drop_from_fsdp(root: nn.Module, parameters: set[nn.Parameter]) -> None:
    """FSDP2 has no public way to let go of a parameter."""
    module: Any
    for module in root.modules():
        if not hasattr(module, "_get_fsdp_state"):
            continue
        state = module._get_fsdp_state()
        for group in list(_fsdp_groups(state)):
            group.comm_ctx.post_forward_order = []  # Or backward might prefetch an emptied group.
            for record in [p for p in group.fsdp_params if p.sharded_param in parameters]:
                record._post_load_hook_handle.remove()
                group.fsdp_params.remove(record)
            if group.fsdp_params:
                # Newer releases keep positions in that list, and a selection from it.
                if getattr(group, "_reduce_scatter_param_indices", None):
                    group._init_mp_dtypes()
                    group._init_reduce_scatter_param_order()
                continue
            if hasattr(state, "_fsdp_param_groups"):
                state._fsdp_param_groups.remove(group)
            else:
                state._fsdp_param_group = None


def fsdp_unit_of(module: Any) -> int:
    """Equal for modules that went into one `fully_shard` call as a list."""
    return id(module._get_fsdp_state())


def reshards_after_forward(module: Any) -> bool:
    """What FSDP2's `set_reshard_after_forward` sets, which has no getter."""
    groups = _fsdp_groups(module._get_fsdp_state())
    return any(group.post_forward_mesh_info is not None for group in groups)


def gather_on_one_stream(root: Any) -> None:
    """Call it before the first forward, or twice the output head's size stays reserved for good.

    Gathers otherwise allocate on a stream of their own, whose freed memory nothing else can reuse.
    """
    if hasattr(root, "_set_unshard_async_op"):
        root._set_unshard_async_op(True)


# The compiler


def compile_block(function: Callable[..., Any], optional: bool) -> Callable[..., Any]:
    """`torch.compile`. If it is `optional`, a failure to compile is only logged.

    With the `kernels` package installed, layers set and restore a global as they run, and torch
    would leave a checkpointed block with such a side effect uncompiled.
    """
    lenient = torch._dynamo.config.patch(
        skip_fwd_side_effects_in_bwd_under_checkpoint=True, suppress_errors=optional
    )
    return lenient(torch.compile(function))
