"""Exports for servers are the same from any number of ranks."""

import copy

import pytest
import torch
from peft import get_peft_model
from safetensors.torch import load_file
from torch.distributed.tensor import DTensor

import shardq
from shardq import _world
from shardq._exports import CALIBRATED
from shardq.hf import tree
from tests.hf import calibrated, llama_cpp, tiny


def weights_of(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.suffix != ".json"}


def packed_values(folder):
    if not (folder / "model.gguf").exists():
        stored = sorted(load_file(folder / "model.safetensors").items())
        return torch.cat([t.view(torch.uint8).flatten() for k, t in stored if "_packed" in k])
    import gguf

    stored = gguf.GGUFReader(folder / "model.gguf").tensors
    arrays = (gguf.dequantize(t.data, t.tensor_type) for t in stored if t.tensor_type > 1)
    return torch.cat([torch.tensor(array).flatten() for array in arrays])


@pytest.mark.filterwarnings("ignore:.*(without calibration|NVFP4 experts)")
@pytest.mark.parametrize(
    ("format", "table", "name"),
    [
        ("gguf", "iq4_nl", "gpt_oss"),
        ("compressed-tensors", "nvfp4", "mixtral"),
        ("merged-original", "nf4", "mixtral"),
        ("merged-gguf", "nf4", "gpt_oss"),
        ("merged-compressed-tensors", "nf4", "llama tied"),
        ("merged-compressed-tensors", "int4", "llama tied"),
        ("merged-compressed-tensors", "nvfp4", "mixtral"),
    ],
)
def test_ranks_write_what_one_process_does(format, table, name, world, shared_path):
    if format.endswith("gguf"):
        pytest.importorskip("gguf")
    if world.rank == 0:
        llama_cpp.save(shared_path / "base", name)
    _world.gather(None)
    options = {"peft_config": tiny.lora(), "table": table}
    model = tiny.perturb_(shardq.from_pretrained(shared_path / "base", **options))
    weight = tree.base_state(tree.base_model(model))["model.layers.0.self_attn.q_proj.weight"]
    assert world.size == 1 or (isinstance(weight, DTensor) and len(weight.to_local()) < len(weight))
    batches = calibrated.batches() if format in CALIBRATED else None
    shardq.export(model, shared_path / "ranks", format, calibration=batches)

    base = tiny.loaded_whole(shared_path / "base", world.device, table=table)
    whole = get_peft_model(base, copy.deepcopy(model.peft_config["default"]))
    trained = {key: tensor for key, tensor in tiny.contents(model).items() if "lora_" in key}
    assert not whole.load_state_dict(trained, strict=False).unexpected_keys
    alone = shared_path / f"alone-{world.rank}"
    shardq.export(whole, alone, format, calibration=batches)
    if batches is None:
        assert weights_of(shared_path / "ranks") == weights_of(alone)
    else:  # The ranks add up their moments in another order, which moves a few codes.
        ours, expected = packed_values(shared_path / "ranks"), packed_values(alone)
        assert (ours == expected).float().mean() > 0.9


def test_a_refusal_reaches_every_rank(world, shared_path):
    pytest.importorskip("gguf")
    if world.rank == 0:
        tiny.save(shared_path / "base")
    _world.gather(None)
    model = shardq.from_pretrained(shared_path / "base", peft_config=tiny.lora(), table="int4")
    with pytest.raises(FileNotFoundError, match="carries the tokenizer"):
        shardq.export(model, shared_path / "out", "gguf")
