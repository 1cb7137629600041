"""Llama-shaped LoRA models with random weights, built from stock transformers, PEFT and FSDP2."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from transformers import AutoConfig, AutoModelForCausalLM, LlamaConfig

from benchmarks.weights import frozen_linear, random_weight

_FIELDS = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
)
SHAPES = {
    "tiny": (512, 1024, 2, 8, 4, 512),
    "smollm2-135m": (576, 1536, 30, 9, 3, 49152),
    "llama-3-8b": (4096, 14336, 32, 32, 8, 128256),
    "llama-4-layers": (4096, 14336, 4, 32, 8, 8192),
    "llama-3-70b": (8192, 28672, 80, 64, 8, 128256),
    "llama-2-70b": (8192, 28672, 80, 64, 8, 32000),
    "llama-3.1-405b": (16384, 53248, 126, 128, 8, 128256),
}
_FEW_EXPERTS = {"num_experts": 64, "num_experts_per_tok": 4, "moe_intermediate_size": 256}
_QWEN_EXPERTS = {
    **{"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
    **{"head_dim": 128, "norm_topk_prob": True},
}
_MXFP4 = {"quantization_config": {"quant_method": "mxfp4"}}
# Other families: the model type, the sizes above, and other settings.
_OTHERS = {
    "qwen3-4b": ("qwen3", (2560, 9728, 36, 32, 8, 151936), {"tie_word_embeddings": True}),
    "qwen2.5-14b": ("qwen2", (5120, 13824, 48, 40, 8, 152064), {}),
    "mistral-24b": ("mistral", (5120, 32768, 40, 32, 8, 131072), {"head_dim": 128}),
    "qwen3-8b": ("qwen3", (4096, 12288, 36, 32, 8, 151936), {}),
    "qwen3.5-9b": ("qwen3_5_text", (4096, 12288, 32, 16, 4, 248320), {}),
    "qwen3-32b": ("qwen3", (5120, 25600, 64, 64, 8, 151936), {"head_dim": 128}),
    "tiny-experts": ("qwen3_moe", (512, 1024, 2, 8, 4, 512), _FEW_EXPERTS),
    "qwen3-30b-a3b": ("qwen3_moe", (2048, 6144, 48, 32, 4, 151936), _QWEN_EXPERTS),
    "qwen3-30b-a3b-8-layers": ("qwen3_moe", (2048, 6144, 8, 32, 4, 151936), _QWEN_EXPERTS),
    "gpt-oss-120b": ("gpt_oss", (2880, 2880, 36, 64, 8, 201088), _MXFP4),
    "deepseek-v3": ("deepseek_v3", (7168, 18432, 61, 128, 128, 129280), {}),
}
_WORDS = 49152
_GEMMA4 = {"global_head_dim": 512, "num_global_key_value_heads": 4, "attention_k_eq_v": True}
_GEMMA4 |= {"sliding_window": 1024, "hidden_size_per_layer_input": 0}
_GLM = {"head_dim": 128, "n_routed_experts": 32, "moe_intermediate_size": 1408}
_DEEPSEEK = {"n_routed_experts": 64, "moe_intermediate_size": 1408, "num_experts_per_tok": 6}
_DEEPSEEK |= {"first_k_dense_replace": 1}
_IDS = {"pad_token_id": 3, "bos_token_id": 1, "eos_token_id": 2}
# A few layers of each family at a released model's widths, with a small vocabulary.
FAMILIES = {
    "gpt-oss": ("gpt_oss", (2880, 2880, 4, 64, 8, _WORDS), {"num_local_experts": 32}),
    "qwen3.5": ("qwen3_5_text", (4096, 12288, 8, 16, 4, _WORDS), {}),
    "qwen3-moe": ("qwen3_moe", (2048, 6144, 8, 32, 4, _WORDS), _QWEN_EXPERTS),
    "gemma-4": ("gemma4_text", (5376, 21504, 6, 32, 16, _WORDS), _GEMMA4),
    "phi-4": ("phi3", (5120, 17920, 8, 40, 10, _WORDS), {"max_position_embeddings": 16384}),
    "gemma-2": ("gemma2", (3584, 14336, 6, 16, 8, _WORDS), {}),
    "gemma-3": ("gemma3_text", (3840, 15360, 6, 16, 8, _WORDS), {"sliding_window": 1024}),
    "olmo-3": (
        "olmo3",
        (4096, 11008, 8, 32, 32, _WORDS),
        {**_IDS, "max_position_embeddings": 8192},
    ),
    "glm-4.5": ("glm4_moe", (4096, 10944, 4, 96, 8, _WORDS), _GLM),
    "deepseek": ("deepseek_v3", (2048, 10944, 4, 16, 16, _WORDS), _DEEPSEEK),
}


def llama_config(shape: str, **changes: Any) -> LlamaConfig:
    fields = dict(zip(_FIELDS, SHAPES[shape], strict=True))
    fields |= {"max_position_embeddings": 8192, "tie_word_embeddings": shape == "smollm2-135m"}
    return LlamaConfig(**fields | {"use_cache": False} | changes)


def config_of(shape: str) -> Any:
    if shape in SHAPES:
        return llama_config(shape, max_position_embeddings=1 << 17)
    kind, sizes, settings = (_OTHERS | FAMILIES)[shape]
    return AutoConfig.for_model(kind, **dict(zip(_FIELDS, sizes, strict=True)), **settings)


def lora_config() -> LoraConfig:
    return LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")


def lora_model(library: str, config: LlamaConfig, mesh: DeviceMesh, **fsdp_options: Any) -> Any:
    """A bf16 model whose blocks are in `library`'s format, checkpointed and sharded one by one.

    Every library starts from the same values. Only one dense block weight exists at a time.
    """
    device = torch.device(mesh.device_type)
    torch.manual_seed(0)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for name, module in list(model.named_modules()):
        if isinstance(module, nn.Linear) and module is not model.lm_head:
            weight = random_weight(module.out_features, module.in_features, device)
            model.set_submodule(name, frozen_linear(library, weight))
        elif isinstance(module, nn.Linear | nn.Embedding):
            module.weight = nn.Parameter(random_weight(*module.weight.shape, device))
        elif name.endswith("norm"):
            module.weight = nn.Parameter(torch.ones_like(module.weight, device=device))
    model.model.rotary_emb = type(model.model.rotary_emb)(config).to(device)
    # transformers sets this when it loads with bitsandbytes, and PEFT picks its layer by it.
    model.is_loaded_in_4bit = library == "bitsandbytes"
    model.gradient_checkpointing_enable({"use_reentrant": False})
    blocks = model.model.layers
    with device:
        model = get_peft_model(model, lora_config(), autocast_adapter_dtype=False)
    for block in blocks:
        fully_shard(block, mesh=mesh, **fsdp_options)
    return fully_shard(model, mesh=mesh, **fsdp_options).train()


def adamw(model: nn.Module) -> torch.optim.AdamW:
    return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-5)


def train_step(model: nn.Module, optimizer: torch.optim.Optimizer, tokens: torch.Tensor) -> Any:
    loss = model(input_ids=tokens, labels=tokens).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


def simulated_world(size: int, device: torch.device) -> DeviceMesh:
    """Rank 0 of `size` on torch's fake process group: real memory and compute, no network.

    An all-gather there repeats this rank's shard, so gathered weights have realistic values.
    Call `keep_gradients_local` on the model as well.
    """
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=size)
    return init_device_mesh(device.type, (size,))


class _Collective:
    def allocate(self, size: Any, *, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        return torch.empty(*size, dtype=dtype, device=device)


class _LocalReduceScatter(_Collective):
    def __call__(self, output_tensor: torch.Tensor, input_tensor: torch.Tensor, **_: Any) -> None:
        output_tensor.copy_(input_tensor[: output_tensor.numel()])


class CountingAllGather(_Collective):
    """FSDP2's ordinary all-gather, with a count of the bytes that come out of it."""

    def __init__(self, model: nn.Module) -> None:
        self.bytes = 0
        for module in model.modules():
            if isinstance(module, FSDPModule):
                module.set_custom_all_gather(self)

    def __call__(self, output_tensor: torch.Tensor, input_tensor: torch.Tensor, **how: Any) -> Any:
        self.bytes += output_tensor.nbytes
        gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
        return gather(output_tensor, input_tensor, **how)


def keep_gradients_local(model: nn.Module) -> None:
    """The fake group's reduce-scatter writes nothing, and NaNs would change the GPU's speed."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.set_custom_reduce_scatter(_LocalReduceScatter())
