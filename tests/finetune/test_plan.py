from dataclasses import replace

import pytest
import torch.distributed as dist
from transformers import AutoConfig

from benchmarks.contenders import Load
from benchmarks.finetune import CASES
from benchmarks.models import CountingAllGather, config_of
from benchmarks.simulated import Command, options_for
from shardq import NF4Tensor, _world
from shardq.finetune import main
from shardq.finetune.settings.options import fit_hardware, parse
from shardq.finetune.setup import parallelism
from shardq.finetune.setup.plan import Planner
from shardq.finetune.setup.remedies import remedies
from shardq.parallel.shards import local
from tests.checks import slow_on_cpu
from tests.finetune.tiny import ROOT


@pytest.mark.parametrize("replicated", [True, False])
def test_planned_shards_and_traffic_are_the_real_ones(monkeypatch, replicated):
    monkeypatch.setattr(parallelism, "_MOST_REPLICATED_BYTES", replicated << 30)
    load, flags = Load(2, 32, "recompute"), "--micro-batch-size 1 --dtype fp32"
    try:
        command = Command("tiny", 3, flags)
        stepper = command.stepper(load)
        gathered = CountingAllGather(stepper.model.module)
        stepper.train([command.samples([32])] * 6, 1e-3, 1)
    finally:
        dist.destroy_process_group()
    plan = Planner(command.config, options_for(load, 3, flags), 3).plan()
    assert plan.gathered == gathered.bytes
    shards = [local(p) for p in stepper.model.module.parameters() if not p.requires_grad]
    assert plan.resident["weight shards"] == sum(getattr(s, "packed", s).nbytes for s in shards)


@pytest.mark.parametrize("flags", ["", "--expert-parallel 2", "--expert-parallel 4"])
def test_planned_shards_of_experts_are_the_real_ones(flags):
    flags += " --dtype fp32"
    try:
        command = Command("tiny-experts", 4, flags)
        plan = Planner(command.config, options_for(Load(1, 32, "recompute"), 4, flags), 4).plan()
    finally:
        dist.destroy_process_group()
    shards = [local(p) for p in command.module.parameters() if not p.requires_grad]
    assert plan.resident["weight shards"] == sum(getattr(s, "packed", s).nbytes for s in shards)
    assert bool(plan.routed) == ("expert" in flags)


# Each shipped config, with the shapes of its model, its cards and their GB.
CONFIGS = {
    "8b-one-gpu": ("qwen3-8b", 1, 12),
    "preferences": ("qwen3-8b", 1, 12),
    "grpo": ("qwen3-8b", 1, 24),
    "70b-two-gpus": ("llama-3-70b", 2, 40),
    "experts": ("qwen3-30b-a3b", 1, 24),
}


@pytest.mark.parametrize("file", sorted(ROOT.glob("examples/configs/*")), ids=lambda f: f.stem)
@pytest.mark.slow_on_cpu
def test_shipped_configs_fit_the_cards_that_they_name(file):
    shape, ranks, gigabytes = CONFIGS[file.stem]
    options = fit_hardware(parse(["--config", str(file)]), ranks, gpu=True)
    plan = Planner(config_of(shape), options, ranks).plan()
    assert max(plan.peak, plan.sampling_peak) + (2 << 30) < gigabytes * 1e9


@pytest.mark.slow_on_cpu
def test_the_plan_counts_the_cache_and_the_teacher(tmp_path, capsys):
    for shape in ("qwen3-8b", "qwen3-32b"):
        config_of(shape).save_pretrained(tmp_path / shape)

    def planned(shape, flags):
        assert main(["--model", str(tmp_path / shape), *flags.split()]) == 0
        rows = capsys.readouterr().out.split("\n\n")[1].splitlines()[1:]
        return {row[:24].strip(): float(row[24:].split()[0]) for row in rows}

    large = planned("qwen3-32b", "--plan 1 --reward final_answer --batch-size 16")
    tokens = 16 * 1536 + 128 * (512 + 64)
    assert large["KV cache"] == pytest.approx(tokens * 64 * 2 * 8 * 128 * 2 / 2**30, abs=0.01)
    assert max(large["peak allocated"], large["peak while sampling"]) + 2 < 80e9 / 2**30
    taught = f"--plan 2 --teacher {tmp_path}/qwen3-32b"
    small, dense = (
        planned("qwen3-8b", taught + f) for f in ("", " --teacher-bits 16 --generations 0")
    )
    assert small["teacher's shards"] == pytest.approx(large["weight shards"] / 2, rel=0.01)
    assert dense["teacher's shards"] == pytest.approx(32.76e9 / 2**30, rel=0.01)
    assert "KV cache" in small and "KV cache" not in dense


@pytest.mark.slow_on_cpu
def test_plan_reads_only_the_config(tmp_path, capsys):
    config_of("llama-3-8b").save_pretrained(tmp_path)
    assert main(["--model", str(tmp_path), "--plan", "8"]) == 0
    lines = capsys.readouterr().out.splitlines()
    table = {line[:24].strip(): line[24:].split() for line in lines}
    nf4, bf16 = map(float, table["weight shards"])
    assert bf16 == pytest.approx(8.03e9 * 2 / 8 / 2**30, abs=0.01)
    assert nf4 == pytest.approx((6.98e9 * 4.15 / 8 + 1.05e9 * 2) / 8 / 2**30, abs=0.01)
    nf4, bf16 = map(float, table["all-gathered a step"])
    assert 0.26 < nf4 / bf16 < 0.33


# Peak allocated GiB from `python -m benchmarks.finetune` on an H100 with torch 2.11.
MEASURED = {
    "405b": 34.68,
    "70b": 20.81,
    "8b": 5.284,
    "8b-kept": 11.68,
    "qwen3-4b": 19.51,
    "qwen2.5-14b": 7.521,
    "mistral-24b": 11.7,
}


@pytest.mark.parametrize(
    "name", [name if name in ("8b", "qwen3-4b") else slow_on_cpu(name) for name in MEASURED]
)
def test_plan_is_within_a_tenth_of_the_measured_peak(name):
    assert CASES[name].plan().peak / 2**30 == pytest.approx(MEASURED[name], rel=0.1)


@pytest.mark.slow_on_cpu
def test_remedies_are_the_mildest_flags_that_fit():
    config, options = config_of("llama-3-8b"), options_for(Load(4, 2048, "keep"), 1)

    def first(gib):
        return remedies(options, config, gib * 2**30).splitlines()[-2:][0].partition("(")[0].strip()

    assert first(24) == "--activations recompute"
    assert first(9) == "--activations recompute --micro-batch-size 2"
    assert first(5) == "--activations offload --micro-batch-size 1 --cpu-offload"
    assert first(1).startswith("No flags make this fit")


@pytest.mark.slow_on_cpu
def test_a_long_sample_gets_context_parallelism(monkeypatch):
    config, load = config_of("llama-3-8b"), Load(1, 131072, "recompute")
    alone = remedies(options_for(load, 1), config, 24 * 2**30, host=8 * 2**30)
    assert "--seq-len" in alone.splitlines()[1]  # Offloading alone would take 32 GiB there.
    assert "On 4 such GPUs, these should:\n  --context-parallel 4  (" in alone
    monkeypatch.setattr(_world, "size", lambda: 8)
    lines = remedies(options_for(load, 8), config, 24 * 2**30).splitlines()[1:]
    assert [line.split()[:2] for line in lines] == [["--context-parallel", n] for n in "48"]


@pytest.mark.slow_on_cpu
def test_the_plan_splits_activations_and_sums_the_hosts(tmp_path, capsys):
    config = config_of("llama-3-8b")
    config.max_position_embeddings = 1 << 20
    config.save_pretrained(tmp_path)
    flags = f"--model {tmp_path} --plan 8 --seq-len {1 << 20} --batch-size 1 --activations offload"
    assert main([*flags.split(), "--context-parallel", "8"]) == 0
    output = capsys.readouterr().out
    table = {line[:24].strip(): line[24:].split()[:1] for line in output.splitlines()}
    assert float(*table["peak allocated"]) + 2 < 24e9 / 2**30
    assert table["pinned on the host"] == ["32.00"] and "all 8 pin 256.00 GiB" in output
    # Queries, keys, values and outputs, three times in each block. An eighth stays.
    sent = (1 << 17) * 128 * 2 * (32 + 8) * 2 * 3 * 32 * 7 / 8
    assert float(*table["sent for heads a step"]) == pytest.approx(sent / 2**30, abs=0.01)


def test_pinned_memory_is_counted_as_torch_rounds_it():
    config = config_of("qwen2.5-14b")  # A block's input of 4096 tokens is 40 MiB.
    offloaded = Planner(config, options_for(Load(1, 4096, "offload"), 1), 1).plan()
    assert offloaded.host == 48 * (64 << 20)
    on_gpu, on_host = (
        Planner(config, options_for(Load(1, 4096, "recompute"), 2, flags), 2).plan()
        for flags in ("", "--cpu-offload")
    )
    assert 1.2 < on_host.host / sum(on_gpu.resident.values()) < 2


@pytest.mark.parametrize(("version", "count"), [(2, 3), (3, 0)])
def test_a_gemma_3n_run_keeps_the_layers_that_it_began_with(version, count):
    config = AutoConfig.for_model("gemma3n_text", num_hidden_layers=1, num_kv_shared_layers=0)
    options = replace(options_for(Load(1, 32, "keep"), 1), first_version=version)
    altup = Planner(config, options, 1)._blocks[0].altup
    assert sum(isinstance(p, NF4Tensor) for p in altup.parameters()) == count
    assert sum(p.requires_grad for p in altup.parameters()) == 2 * count
