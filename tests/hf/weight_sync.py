"""What TRL would send to vLLM, by TRL's own iterator. A stock model stands in for vLLM's."""

from types import SimpleNamespace

import torch
from transformers import AutoModelForCausalLM
from trl.distributed import DistributedBackend
from trl.generation.vllm_generation import VLLMGeneration

from tests.hf import tiny


def weights(model, device, fsdp=False):
    plugin = SimpleNamespace(fsdp_version=2) if fsdp else None
    state = SimpleNamespace(deepspeed_plugin=None, fsdp_plugin=plugin)
    sync = object.__new__(VLLMGeneration)  # Its constructor would start vLLM.
    sync.model, sync.accelerator = model, SimpleNamespace(state=state, device=device)
    sync._dist = DistributedBackend(sync.accelerator)
    return dict(sync._iter_named_params())


def logits(model, folder, device, fsdp=False):
    sent, served = weights(model, device, fsdp), AutoModelForCausalLM.from_pretrained(folder)
    assert sent.keys() == dict(served.named_parameters()).keys()
    for tensor in sent.values():
        assert type(tensor) is torch.Tensor and tensor.is_contiguous() and tensor.device == device
    served.load_state_dict(sent, strict=False)
    return tiny.logits(served.to(device), device)
