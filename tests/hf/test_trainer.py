import sys

import pytest
import torch
from peft import get_peft_model
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, Trainer, TrainingArguments

import shardq
from tests.hf import ranks, tiny


def test_one_process_saves_and_resumes(saved, tmp_path):
    def run(resume=None):
        base = AutoModelForCausalLM.from_pretrained(saved(), quantization_config=shardq.NF4Config())
        args = TrainingArguments(
            str(tmp_path), max_steps=4, save_steps=2, learning_rate=0.01, disable_tqdm=True
        )
        data = [{"input_ids": row, "labels": row} for row in tiny.TOKENS]
        trainer = Trainer(get_peft_model(base, tiny.lora()), args, train_dataset=data)
        trainer.train(resume_from_checkpoint=resume)
        return trainer.model

    straight = run()
    assert all(value.any() for name, value in tiny.contents(straight).items() if "lora_B" in name)
    resumed = run(str(tmp_path / "checkpoint-2"))
    torch.testing.assert_close(tiny.contents(resumed), tiny.contents(straight))


def test_a_dense_broadcast_set_up_after_loading_is_refused(saved, tmp_path, monkeypatch):
    base = AutoModelForCausalLM.from_pretrained(saved(), quantization_config=shardq.NF4Config())
    args = TrainingArguments(str(tmp_path))
    monkeypatch.setenv("FSDP_CPU_RAM_EFFICIENT_LOADING", "true")
    with pytest.raises(ValueError, match="cpu_ram_efficient_loading"):
        Trainer(get_peft_model(base, tiny.lora()), args)


@pytest.mark.parametrize("by_shardq", [False, True])
def test_trainer_sees_a_4_bit_model(by_shardq, saved, tmp_path, monkeypatch):
    dense = AutoModelForCausalLM.from_pretrained(saved())
    if by_shardq:
        base = shardq.from_pretrained(saved())
    else:
        base = AutoModelForCausalLM.from_pretrained(saved(), quantization_config=shardq.NF4Config())
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    for options in ({}, {"exclude_embeddings": True}):
        assert base.num_parameters(**options) == dense.num_parameters(**options)
    monkeypatch.undo()
    model = get_peft_model(base, tiny.lora())
    assert model.is_loaded_in_4bit is True
    assert model.num_parameters(only_trainable=True) == model.get_nb_trainable_parameters()[0]
    trainer = Trainer(model, TrainingArguments(str(tmp_path)))
    trainer.args._n_gpu = 2
    assert trainer._wrap_model(model) is model


def test_a_dequantized_model_is_not_4_bit(saved):
    base = AutoModelForCausalLM.from_pretrained(saved(), quantization_config=shardq.NF4Config())
    assert not hasattr(base.dequantize(), "is_loaded_in_4bit")


@pytest.mark.parametrize("gpu", [0, "cuda:0", torch.device("cuda", 0)])
def test_a_device_map_that_spills_is_refused(gpu, saved):
    places = {"model": gpu, "lm_head": gpu, "model.layers.1": "cpu"}
    with pytest.raises(ValueError, match=r"model\.layers\.1 on the CPU.*CPUOffloadPolicy"):
        AutoModelForCausalLM.from_pretrained(
            saved(), quantization_config=shardq.NF4Config(), device_map=places
        )


def write_inputs(path):
    tiny.save(path / "model")
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(101)}, unk_token="w3"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w2")
    tokenizer.save_pretrained(path / "model")
    lines = (" ".join(f"w{4 + i + j}" for j in range(6 + i % 5)) for i in range(40))
    (path / "data.txt").write_text("\n".join(lines))


@pytest.mark.gpu
def test_two_ranks_shard_save_and_resume(tmp_path):
    write_inputs(tmp_path)
    assert ranks.finish(ranks.start(2, "trainer_rank.py", tmp_path)) == [0, 0]
