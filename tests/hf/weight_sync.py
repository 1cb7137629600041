"""What TRL would send to vLLM, by TRL's own code. A stock model stands in for vLLM's."""

from types import SimpleNamespace

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM
from trl.distributed import DistributedBackend
from trl.generation import vllm_generation

from shardq import _world
from tests.hf import tiny


def weights(model, device, fsdp=False):
    plugin = SimpleNamespace(fsdp_version=2) if fsdp else None
    state = SimpleNamespace(deepspeed_plugin=None, fsdp_plugin=plugin)
    sync = object.__new__(vllm_generation.VLLMGeneration)  # Its constructor would start vLLM.
    sync.model, sync.accelerator = model, SimpleNamespace(state=state, device=device)
    sync._dist = DistributedBackend(sync.accelerator)
    return dict(sync._iter_named_params())


def logits(model, folder, device, fsdp=False):
    stock = AutoModelForCausalLM.from_pretrained(folder)
    sent = weights(model, device, fsdp)
    # The names, and whether buffers are among them, depend on TRL's release.
    assert sent.keys() == weights(stock, device).keys()
    for tensor in sent.values():
        assert type(tensor) is torch.Tensor and tensor.is_contiguous() and tensor.device == device
    served = type(stock).from_pretrained(None, config=stock.config, state_dict=sent)
    return tiny.logits(served.to(device), device)


def adapter_logits(model, folder, path, device):
    """For a server with `--enable-lora`, which holds the base and is sent only the adapter."""
    if not hasattr(vllm_generation, "save_lora_adapter"):
        pytest.skip("needs TRL 1.21")
    accelerator = SimpleNamespace(device=device, is_main_process=_world.rank() == 0)
    vllm_generation.save_lora_adapter(model, accelerator, "default", str(path))
    _world.gather(None)
    served = PeftModel.from_pretrained(tiny.decode_(tiny.loaded_whole(folder, device)), path)
    return tiny.logits(served, device)
