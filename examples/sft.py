"""QLoRA with TRL's SFTTrainer. Under torchrun each rank loads and keeps only its share of the base.

torchrun --nproc-per-node 2 examples/sft.py --model NAME --data chats.jsonl --out runs/a
"""

import argparse

import torch
from datasets import load_dataset
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer

import shardq


def main(argv: list[str] | None = None) -> SFTTrainer:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", required=True, help="a folder or a hub id")
    parser.add_argument("--data", required=True, help="JSON lines with `messages` or `text`")
    parser.add_argument("--out", required=True)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--resume", metavar="CHECKPOINT", help="such as OUT/checkpoint-50")
    options = parser.parse_args(argv)

    # The config comes first: it starts the process group over which the model is sharded.
    args = SFTConfig(
        output_dir=options.out,
        max_steps=options.steps,
        save_steps=0.5,
        learning_rate=2e-4,
        use_cpu=not torch.cuda.is_available(),
    )
    trainer = SFTTrainer(
        model=shardq.optimize_(shardq.from_pretrained(options.model, dtype=torch.bfloat16)),
        args=args,
        train_dataset=load_dataset("json", data_files=options.data, split="train"),
        peft_config=LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"),
    )
    trainer.train(resume_from_checkpoint=options.resume)
    trainer.save_model()
    return trainer


if __name__ == "__main__":
    main()
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
