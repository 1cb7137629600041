"""One rank of test_hub.py's job: each load of a list, against the hub at HF_ENDPOINT."""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from transformers import AutoConfig

import shardq
from shardq import _world
from shardq.hf.load import build
from tests.hf import tiny


def load(name, into=None, **options):
    if into:
        model = build.build(AutoConfig.from_pretrained(into))
        return {"contents": tiny.contents(shardq.load_weights_(model, name, **options))}
    model = shardq.from_pretrained(name, **options)
    return {
        "contents": tiny.contents(model),
        "name": model.name_or_path,
        "top_k": model.generation_config.top_k,
    }


if __name__ == "__main__":
    path, results = Path(sys.argv[1]), {}
    _world.join()
    for label, options in json.loads((path / "loads.json").read_text()).items():
        try:
            results[label] = load(**options)
        except OSError as error:
            results[label] = {"error": str(error)}
    torch.save(results, path / f"rank{_world.rank()}.pt")
    dist.destroy_process_group()
