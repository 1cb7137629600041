"""Context parallelism against one process with stock transformers and PEFT."""

import pytest
import torch
import torch.distributed as dist
from accelerate.state import AcceleratorState
from peft import get_peft_model
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy
from torch.distributed.tensor import DTensor
from transformers import AutoConfig, AutoModelForCausalLM, Trainer, TrainingArguments

import shardq
from shardq import NF4Tensor, _world
from shardq.hf.families.blocks import specs_of
from shardq.nn.block import sizes
from shardq.nn.loss import token_divergences, token_log_probs
from shardq.parallel import shards
from shardq.parallel.context import TokenSplit, even_ranges
from shardq.training import blocks
from tests.checks import relative_error, slow_on_cpu
from tests.hf import families, mixtures, pairs, table, tiny
from tests.hf.test_trainer import write_inputs
from tests.test_docs import run_snippets

pytestmark = [
    pytest.mark.filterwarnings("error:FSDP2-wrapped module .*(Layer|Wrapper)"),
    pytest.mark.filterwarnings("error:Despite context_parallel"),
    pytest.mark.filterwarnings("error:shardq leaves (this model|generation)"),
]

_LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 9}
_LONG_ROPE |= {"short_factor": [1.0] * 8, "long_factor": [3.0] * 8, "factor": 4.0}
CONFIGS = {
    **table.CONFIGS,
    # On two ranks, each has two heads of one key head and one head of another.
    "llama uneven": {"hidden_size": 96, "num_attention_heads": 6, "num_key_value_heads": 3},
    "gpt_oss one head": {
        **table.CONFIGS["gpt_oss"],
        **{"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 64},
    },
    "qwen3_5_text one head": {
        **table.CONFIGS["qwen3_5_text"],
        **{"linear_num_key_heads": 1, "linear_num_value_heads": 1, "num_key_value_heads": 1},
    },
    "mixtral": {**table.CONFIGS["mixtral"], "num_local_experts": 4},
    "phi3 long rope": {"rope_parameters": _LONG_ROPE, "original_max_position_embeddings": 9},
}
QUICK = ("llama uneven", "gpt_oss", "qwen3_5_text", "gemma4_text", "llama4_text", "phi3 long rope")
QUICK += ("qwen3_5_text one head",)


@pytest.fixture(autouse=True)
def _several_ranks(world):
    if world.size == 1:
        pytest.skip("a batch is split between ranks")


@pytest.fixture
def tokens_computed(monkeypatch):
    """How many tokens this rank has given to each block."""
    counts, run = [], blocks.run

    def counting(spec, weights, hidden, *args, **kwargs):
        counts.append(len(hidden))
        return run(spec, weights, hidden, *args, **kwargs)

    monkeypatch.setattr(blocks, "run", counting)
    return counts


def saved(path, name="llama"):
    folder, fields = path / name, {**tiny.FAMILIES["llama"], **CONFIGS[name]}
    with _world.together():
        if _world.rank() == 0 and not folder.exists():
            torch.manual_seed(0)
            config = AutoConfig.for_model(name.split()[0], initializer_range=0.1, **fields)
            model = AutoModelForCausalLM.from_config(config)
            for parameter in model.parameters():
                parameter.data += 0.05 * torch.randn_like(parameter)
            model.save_pretrained(folder)
    return folder


def load(path, name="llama", degree=None, adapter=None, **keywords):
    attention = CONFIGS[name].get("attn_implementation")
    model = shardq.from_pretrained(
        saved(path, name),
        peft_config=adapter or tiny.lora(),
        context_parallel=degree or _world.size(),
        attn_implementation=attention,
        **keywords,
    )
    return tiny.perturb_(model).train()


def twin_of(model, path, device, name="llama"):
    base = tiny.decode_(tiny.loaded_whole(path / name, device))
    base.set_attn_implementation(model.config._attn_implementation)
    twin, values = get_peft_model(base, model.peft_config["default"]), tiny.contents(model)
    for key, parameter in twin.named_parameters():
        if parameter.requires_grad:
            parameter.data.copy_(values[key])
    return pairs.stock_twin(twin).train()


def gradients(model):
    trained = sorted((n, p) for n, p in model.named_parameters() if p.requires_grad)
    grads = torch.cat([shards.whole(p.grad).flatten() for _, p in trained])
    model.zero_grad()
    return grads


def assert_alike(model, twin, batches, loss_of=lambda m, inputs: m(**inputs).loss, bound=1e-4):
    """`batches` has one for each group of ranks."""
    losses = torch.stack([loss_of(twin, inputs) for inputs in batches])
    losses.mean().backward()
    own = _world.rank() * len(batches) // _world.size()
    loss = loss_of(model, batches[own])
    loss.backward()
    assert loss.item() == pytest.approx(losses[own].item(), rel=bound)
    assert relative_error(gradients(model), gradients(twin)) < bound


def one_row(device, length, labelled=slice(None)):
    ids = (torch.arange(length, device=device)[None] * 7 + length) % 98 + 3
    labels = torch.full_like(ids, -100)
    labels[:, labelled] = ids[:, labelled]
    return {"input_ids": ids, "labels": labels, "use_cache": False}


def test_the_exchanges_are_each_others_adjoint(world):
    counts = [rank + 1 for rank in range(world.size)]
    split = TokenSplit(dist.group.WORLD, counts)
    heads = [range(3), *(range(1, 1 + rank % 2) for rank in range(1, world.size))]
    whole = torch.arange(sum(counts) * 6.0, device=world.device).view(-1, 3, 2)
    own = whole[split.own].clone().requires_grad_()
    by_heads = split.to_heads(own, heads)
    assert by_heads.equal(whole[:, heads[world.rank]])
    by_heads.backward(by_heads.detach())
    holders = whole.new_tensor([sum(head in theirs for theirs in heads) for head in range(3)])
    assert own.grad.equal(own * holders[:, None])
    assert split.to_tokens(by_heads, heads).equal(own.grad)
    assert split.gather(own).equal(whole)


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n in QUICK else pytest.mark.slow) for n in CONFIGS]
)
def test_loss_and_gradients_are_those_of_one_process(name, world, shared_path, tokens_computed):
    model, device = load(shared_path, name), world.device
    packed = [p for p in model.parameters() if isinstance(shards.local(p), NF4Tensor)]
    assert packed and all(isinstance(weight, DTensor) for weight in packed)
    twin = twin_of(model, shared_path, device, name)
    # The last has fewer tokens on a rank than the convolution looks back.
    for inputs in (one_row(device, 23, slice(-3, None)), one_row(device, world.size + 1)):
        tokens_computed.clear()
        assert_alike(model, twin, [inputs])
        count = inputs["input_ids"].numel()
        assert tokens_computed[-1] == len(even_ranges(count, world.size)[world.rank])
    for kind in ("right", "left"):
        assert_alike(model, twin, [pairs.batch(device, kind)])

    # Three packed samples, of which the second crosses the ranks. The twin takes each alone.
    samples = [one_row(device, length, slice(1, None)) for length in (4, 13, 5)]
    joined = {key: torch.cat([s[key] for s in samples], 1) for key in ("input_ids", "labels")}
    positions = torch.cat([torch.arange(s["labels"].numel(), device=device) for s in samples])

    def loss_of(each, _):
        if each is model:
            return model(**joined, position_ids=positions[None], num_items_in_batch=19).loss
        return sum(twin(**sample, num_items_in_batch=19).loss for sample in samples)

    if name.startswith(("phi3 long", "llama4")):  # These depend on the length of the whole row.
        assert_alike(
            model, twin, [pairs.batch(device, "packed")] if "phi3" in name else samples[1:2]
        )
    else:
        assert_alike(model, twin, [None], loss_of)


def test_whole_logits_and_hidden_states_keep_the_batchs_shape(world, shared_path, tokens_computed):
    model = load(shared_path, replicate_adapter=True)
    twin, inputs = twin_of(model, shared_path, world.device), pairs.batch(world.device, "right")
    real, _ = inputs["attention_mask"].bool(), inputs.pop("labels")
    assert_alike(model, twin, [inputs], lambda m, x: m(**x).logits[real].square().mean())

    def of_backbone(each, inputs):
        return each.get_base_model().model(**inputs, return_dict=False)[0][real].sin().mean()

    assert_alike(model, twin, [inputs], of_backbone)
    tiny.assert_same_logits(model, twin, world.device)
    assert max(tokens_computed) <= 24 // world.size


def test_each_rank_gets_the_whole_gradient_of_its_input_embeddings(world, shared_path):
    model, inputs = load(shared_path), pairs.batch(world.device, "right")
    twin = twin_of(model, shared_path, world.device)
    values = twin.get_input_embeddings()(inputs.pop("input_ids")).detach()
    embeds = {each: values.clone().requires_grad_() for each in (model, twin)}
    assert_alike(model, twin, [inputs], lambda m, x: m(inputs_embeds=embeds[m], **x).loss)
    assert relative_error(embeds[model].grad, embeds[twin].grad) < 1e-4
    with pytest.raises(ValueError, match="differ in which inputs require gradients"):
        model(inputs_embeds=values.requires_grad_(world.rank == 1), **inputs)


def test_evaluation_under_inference_mode(world, shared_path):
    model, inputs = load(shared_path), pairs.batch(world.device, "left")
    twin = twin_of(model, shared_path, world.device)
    assert_alike(model, twin, [inputs])
    with torch.inference_mode():
        losses = [model(**inputs, skip_logits=skips).loss.item() for skips in (False, True)]
    assert losses == pytest.approx([twin(**inputs).loss.item()] * 2, rel=1e-4)
    assert_alike(model, twin, [inputs])


def test_per_token_values_come_back_whole_and_a_teacher_lines_up(world, shared_path):
    model, teacher = load(shared_path), load(shared_path, "qwen3", replicate_adapter=True)
    twin = twin_of(model, shared_path, world.device)
    inputs, taught = one_row(world.device, 21, slice(14, None)), []
    weights = torch.linspace(-1, 2, 7, device=world.device)

    def note(logits, targets):
        taught.append(logits)
        return token_log_probs(logits, targets)

    def loss_of(each, inputs):
        if each is twin:
            p, q = (m(**inputs).logits[0, 13:-1].log_softmax(1) for m in (teacher_twin, twin))
            return (p.exp() * (p - q)).sum(1) @ weights
        with torch.no_grad():
            teacher(**inputs, per_token=note)
        teacher.get_output_embeddings().unshard()
        per_token = lambda logits, _: token_divergences(logits, taught[0], False)  # noqa: E731
        return model(**inputs, per_token=per_token).logits @ weights

    teacher_twin = twin_of(teacher, shared_path, world.device, "qwen3")
    assert_alike(model, twin, [inputs], loss_of)
    assert _world.gather(len(taught[0].hidden))[0] == 0


@pytest.mark.parametrize("activations", ["keep", "offload"])
def test_trained_ends_sinks_and_dora(activations, world, shared_path):
    name = "gpt_oss one head"
    adapter = tiny.lora(target_modules=["q_proj"], modules_to_save=["lm_head", "embed_tokens"])
    adapter.use_dora = activations == "keep"
    model = load(shared_path, name, adapter=adapter, replicate_adapter=True)
    twin = twin_of(
        shardq.optimize_(model, activations=activations), shared_path, world.device, name
    )
    for each in (model, twin):
        each.get_base_model().model.layers[0].self_attn.sinks.requires_grad_()
    assert_alike(model, twin, [one_row(world.device, 17, slice(-2, None))])


@pytest.mark.parametrize(
    "name",
    ["qwen3_5", "reward"]
    + [
        pytest.param(name, marks=pytest.mark.slow)
        for name in ("gemma3", "gemma4", "mistral3", "llava", "qwen2_5_vl", "qwen3_vl")
    ],
)
def test_vision_wrappers_and_other_heads(name, world, shared_path):
    with _world.together():
        if world.rank == 0:
            families.save(shared_path, name)
    is_reward = name == "reward"
    targets = r".*\.(q|o|up)_proj" if is_reward else r".*language_model.*\.(q|o|up)_proj"
    adapter = tiny.lora(target_modules=targets, task_type=families.FAMILIES[name].task)
    split, whole = (
        tiny.perturb_(shardq.from_pretrained(shared_path, peft_config=adapter, context_parallel=n))
        for n in (world.size, 1)
    )
    split.enable_input_require_grads()
    batches = [] if is_reward else [pairs.batch(world.device, "right")]
    if name not in ("gemma3", "gemma4", "qwen3_vl"):  # Their images need whole rows.
        batches.append(families.batch_of(name, world.device))
    for inputs in batches:
        assert_alike(split, pairs.stock_twin(whole), [inputs])


@pytest.mark.parametrize("name", ["llama", *map(slow_on_cpu, QUICK[:4])])
def test_with_mixed_precision_and_offloaded_weights(name, world, shared_path):
    """On a GPU, only 16 bits reach the fused kernels."""
    options = {
        "mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.float32),
        "offload_policy": CPUOffloadPolicy(pin_memory=world.device.type == "cuda"),
    }
    split, whole = (load(shared_path, name, n, fsdp_options=options) for n in (world.size, 1))
    # Rounded up for graphs, only one of the two batches would be long enough for fla's kernels.
    shardq.optimize_(whole, compile=False)
    for inputs in (pairs.batch(world.device, "packed"), one_row(world.device, 131)):
        assert_alike(split, whole, [inputs], bound=0.02)


def test_the_snippet_in_the_docs_runs(world, shared_path, tokens_computed):
    if world.size % 2:
        pytest.skip("it splits over pairs of ranks")
    batches = [one_row(world.device, 10)["input_ids"]] * world.size
    names = run_snippets("docs/long-context.md", name=str(saved(shared_path)), batches=batches)
    assert tokens_computed[-1] == 5 and gradients(names["model"]).any()


def test_int8_rounds_as_it_does_without_the_split(world, shared_path):
    split, whole = (
        shardq.optimize_(load(shared_path, degree=degree), compute="int8")
        for degree in (world.size, 1)
    )
    inputs = pairs.batch(world.device, "packed")
    assert_alike(split, whole, [inputs], bound=5e-3)
    rounded = split(**inputs).loss.item()
    assert abs(shardq.optimize_(split)(**inputs).loss.item() - rounded) > 1e-5


def test_with_expert_parallelism_and_the_routers_loss(world, shared_path):
    name = "qwen3_moe"
    adapter = mixtures.lora(target_parameters=[*mixtures.STACKS, "mlp.gate.weight"])
    model = load(shared_path, name, adapter=adapter, expert_parallel=world.size)
    twin, inputs = (
        twin_of(model, shared_path, world.device, name),
        pairs.batch(world.device, "right"),
    )
    inputs["output_router_logits"] = True
    assert_alike(model, twin, [inputs])
    assert_alike(model, twin, [inputs], lambda m, x: (y := m(**x)).aux_loss + 0 * y.loss)


@pytest.mark.parametrize(("degree", "experts"), [(2, 1), (4, 2), (2, 2)])
def test_with_hsdp(degree, experts, world, shared_path):
    if world.size != 4:
        pytest.skip("needs a 2 x 2 mesh")
    name, names = "mixtral" if experts > 1 else "llama", ("replicate", "shard")
    mesh = init_device_mesh(world.device.type, (2, 2), mesh_dim_names=names)
    model = load(shared_path, name, degree, mesh=mesh, expert_parallel=experts)
    batches = [one_row(world.device, 11 + 6 * group) for group in range(4 // degree)]
    assert_alike(model, twin_of(model, shared_path, world.device, name), batches)
    if degree == 2:  # The first group agrees, and has to stop all the same.
        with pytest.raises(ValueError, match="2 and 3 differ in input_ids"):
            model(**one_row(world.device, 9 + (world.rank == 3)))


@pytest.mark.parametrize(
    ("name", "degree", "experts"),
    [("qwen3_5_moe_text", None, 1), ("mixtral", 1, 2), ("mixtral", 2, 2)],
    ids=["alone", "experts 2x2", "both 2x2"],
)
def test_long_batches_in_tiles(name, degree, experts, world, shared_path, monkeypatch):
    """Ranks whose experts exchange tokens must take as many tiles, whatever their lengths."""
    if world.size % experts:
        pytest.skip("needs pairs of ranks")
    for limit, value in (("LONG_TOKENS", 6), ("TILE_TOKENS", 3), ("GROUP_VALUES", 1)):
        monkeypatch.setattr(sizes, limit, value)
    counts, by_tiles = set(), blocks.by_tiles
    monkeypatch.setattr(blocks, "by_tiles", lambda n, *rest: counts.add(n) or by_tiles(n, *rest))
    model = load(shared_path, name, degree, expert_parallel=experts)
    shardq.optimize_(model, activations="offload")
    lengths = (31, 5, 17, 9)[: world.size // (degree or world.size)]
    batches = [one_row(world.device, length) for length in lengths]
    assert_alike(model, twin_of(model, shared_path, world.device, name), batches)
    assert len(counts) == 1 and min(counts) > 1


def test_the_bytes_sent_are_those_that_the_plan_counts(world, shared_path, monkeypatch):
    if 4 % world.size:
        pytest.skip("the plan is for heads that the ranks divide")
    model, inputs, sent = load(shared_path), one_row(world.device, 24), []
    exchange = dist.all_to_all_single

    def counting(output, input, received, sizes, group):
        sent.append(sum(sizes) - sizes[world.rank])
        exchange(output, input, received, sizes, group)

    model(**inputs)  # The first call also probes the loss.
    monkeypatch.setattr(dist, "all_to_all_single", counting)
    shardq.optimize_(model, activations="recompute")(**inputs).loss.backward()
    specs = specs_of(model.get_base_model())
    planned = 3 * sum(sizes.sent_values(spec, 24 // world.size, world.size) for spec in specs)
    assert planned < sum(sent) <= planned + 2 * 24  # And the targets' values, both ways.


def test_a_blocks_output_may_be_changed_in_place(world, shared_path):
    """Qwen3-VL adds its images' features so."""
    model = shardq.optimize_(load(shared_path, degree=1), activations="keep")
    twin = twin_of(model, shared_path, world.device)
    for each in (model, twin):
        each.get_base_model().model.layers[0].register_forward_hook(lambda *call: call[2].mul_(2))
    assert_alike(model, twin, [pairs.batch(world.device)])


def test_a_checkpoint_resumes_with_another_degree(world, shared_path):
    model, other = load(shared_path), load(shared_path, degree=1, seed=1)
    shardq.save_checkpoint(shared_path / "checkpoint", model)
    shardq.load_checkpoint(shared_path / "checkpoint", other)
    assert_alike(model, other, [one_row(world.device, 15)])


@pytest.mark.parametrize("name", ["input_ids", "labels", "attention_mask", "position_ids"])
def test_ranks_that_pass_different_batches_all_get_an_error(name, world, shared_path):
    model = load(shared_path)
    inputs = pairs.batch(world.device, "packed" if name == "position_ids" else "right")
    changed = {**inputs, name: inputs[name].clone()}
    changed[name][0, -1] -= int(world.rank == 1)
    with pytest.raises(ValueError, match=f"must pass the same batch, but 0 and 1 differ in {name}"):
        model(**changed)
    assert_alike(model, twin_of(model, shared_path, world.device), [inputs])


def test_a_batch_that_cannot_be_split_says_so_and_is_right(world, shared_path):
    model = load(shared_path)
    twin, whole = twin_of(model, shared_path, world.device), pairs.batch(world.device)
    for inputs, reason in [
        (pairs.batch(world.device, "gap"), "it is off the fast path"),
        (whole | {"output_hidden_states": True}, "output_hidden_states"),
        (whole | {"use_cache": True}, "the call has a cache"),
    ]:
        with pytest.warns(UserWarning) as said:
            assert_alike(model, twin, [inputs])
        assert any("Despite" in str(w.message) and reason in str(w.message) for w in said)
    body, shapes = model.get_base_model().model, []
    hook = body.norm.register_forward_hook(lambda *call: shapes.append(call[2].shape))
    with hook, pytest.warns(UserWarning, match="Despite.*LlamaRMSNorm has a hook"):
        assert_alike(model, twin, [whole])
    assert shapes == [(2, 12, 64)]
    if world.rank == 1:
        body.layers[0].mlp.up_proj.register_forward_hook(lambda *_: None)
    with pytest.warns(UserWarning, match="Despite.*(another rank|up_proj)"):
        assert_alike(model, twin, [whole])


def test_each_rank_generates_from_its_own_prompts(world, shared_path):
    model = load(shared_path).eval()
    twin, ids = (
        twin_of(model, shared_path, world.device).eval(),
        one_row(world.device, 5 + world.rank),
    )
    settings = {"input_ids": ids["input_ids"], "max_new_tokens": 4, "eos_token_id": None}
    expected = twin.generate(**settings)
    assert model.generate(**settings).equal(expected)
    slow = settings | {"repetition_penalty": 1.5, "use_cache": False}
    with pytest.warns(match="leaves generation"):
        assert model.generate(**slow).equal(twin.generate(**slow))
    prompts = ids["input_ids"].tolist()
    (reply,) = shardq.generate(model, prompts, max_new_tokens=4, temperature=0, stop_tokens=[])
    assert list(reply.tokens) == expected[0, -4:].tolist()
    assert_alike(model.train(), twin.train(), [one_row(world.device, 12)])


def test_what_cannot_be_split_is_refused_on_every_rank(world, shared_path):
    with pytest.raises(ValueError, match=f"must divide the job's {world.size} rank"):
        load(shared_path, degree=5)
    with pytest.raises(ValueError, match="The ranks differ in from_pretrained: context_parallel"):
        load(shared_path, degree=1 if world.rank else world.size)
    with _world.together():
        if world.rank == 0:
            tiny.save(shared_path / "gpt2", "gpt2")
    with pytest.raises(ValueError, match="GPT2LMHeadModel is not"):
        shardq.from_pretrained(shared_path / "gpt2", context_parallel=world.size)


def test_trainers_are_refused_before_the_first_step(world, shared_path, monkeypatch):
    if world.device.type == "cuda":  # accelerate takes it for the card, which ranks may share.
        monkeypatch.setenv("LOCAL_RANK", str(world.device.index))
    trl, datasets = map(pytest.importorskip, ("trl", "datasets"))
    with _world.together():
        if world.rank == 0:
            write_inputs(shared_path)
    settings = {"output_dir": str(shared_path / "out"), "use_cpu": world.device.type == "cpu"}
    data = datasets.Dataset.from_dict({"input_ids": tiny.TOKENS.tolist()})
    try:
        with pytest.raises(ValueError, match="Trainer and TRL give each rank its own"):
            Trainer(load(shared_path), TrainingArguments(**settings))
        model = shardq.from_pretrained(shared_path / "model", context_parallel=world.size)
        with pytest.raises(ValueError, match="Trainer and TRL give each rank its own"):
            trl.SFTTrainer(model, trl.SFTConfig(**settings), None, data, peft_config=tiny.lora())
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
