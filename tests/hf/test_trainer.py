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
