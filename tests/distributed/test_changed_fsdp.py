"""Where FSDP2 is not as shardq expects, every rank says so, and names the releases that work."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from shardq import quantize_
from shardq._compat import fsdp_internals, lookup, torch_internals
from shardq.parallel import fsdp
from shardq.parallel.replicas import release
from shardq.tensor.packing import Packing, repack_
from shardq.training.gathers import Gathers
from tests.distributed.test_fsdp import shard
from tests.distributed.test_placements import needs_record
from tests.distributed.toy import build

VERSIONS = r".*this is torch 2.*2\.11 to 2\.16 work"


@pytest.fixture
def no_collectives(world, monkeypatch):
    def refuse(*args, **kwargs):
        pytest.fail("a collective came before the error")

    for name in ("all_gather_into_tensor", "all_gather_single", "all_reduce", "broadcast"):
        monkeypatch.setattr(dist, name, refuse, raising=False)
    monkeypatch.setattr(DTensor, "full_tensor", refuse)


def replace_record(monkeypatch, record):
    monkeypatch.setattr(fsdp_internals, "find", lambda path: record)
    fresh = functools.cache(fsdp_internals.all_gather_record.__wrapped__)
    monkeypatch.setattr(fsdp_internals, "all_gather_record", fresh)


def forward(world, rows):
    layer = quantize_(nn.Linear(64, rows, bias=False, device=world.device))
    return fully_shard(layer, mesh=world.mesh)(torch.ones(64, device=world.device))


def first_group(module):
    return torch_internals._fsdp_groups(module._get_fsdp_state())[0]


@needs_record
def test_losing_all_gather_input_stops_only_uneven_rows(world, monkeypatch, request):
    replace_record(monkeypatch, lookup.find("torch.distributed.fsdp:AllGatherInput_renamed"))
    assert forward(world, 2 * world.size).any()
    if world.size > 1:
        request.getfixturevalue("no_collectives")
        with pytest.raises(RuntimeError, match="AllGatherInput" + VERSIONS):
            forward(world, 2 * world.size - 1)


def test_all_gather_input_with_other_arguments(world, monkeypatch, no_collectives):
    replace_record(monkeypatch, lambda tensor, axis: None)
    with pytest.raises(RuntimeError, match="other arguments" + VERSIONS):
        forward(world, 5)
    with pytest.raises(RuntimeError, match="other arguments" + VERSIONS):
        fsdp.shard(build(world.device), [], {"mesh": world.mesh})


def test_a_flag_that_is_gone(world, no_collectives):
    model = shard(build(world.device), world.mesh)
    del first_group(model[1]).reduce_grads
    with pytest.raises(RuntimeError, match="reduce_grads" + VERSIONS):
        Gathers(model, list(model)[:2]).prepare()


@pytest.mark.parametrize("listed", ["positions", "records"])
def test_another_list_of_parameters_leaves_the_adapter_in_place(world, no_collectives, listed):
    model = shard(build(world.device), world.mesh)
    group = first_group(model[1])
    group._new_order = [1, 0] if listed == "positions" else group.fsdp_params[::-1]
    before = [list(first_group(module).fsdp_params) for module in (model, model[0], model[1])]
    with pytest.raises(RuntimeError, match="_new_order" + VERSIONS):
        release.replicate_trained_(model)
    assert [first_group(module).fsdp_params for module in (model, model[0], model[1])] == before


def test_buffers_that_cannot_be_found_are_not_left_stale(world, monkeypatch, no_collectives):
    weight = shard(build(world.device), world.mesh)[0].up.base.weight
    monkeypatch.setattr(fsdp_internals, "find", lambda path: lookup.find(path + "_renamed"))
    with pytest.raises(RuntimeError, match="_module_state_mapping" + VERSIONS):
        repack_(weight, Packing(table="int4"))
    assert Packing.of(weight) == Packing()
