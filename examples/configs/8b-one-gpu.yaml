# An 8B model on one card of 12 GB or more:
#   shardq --config examples/configs/8b-one-gpu.yaml --data chats.jsonl
model: Qwen/Qwen3-8B
out: runs/8b
seq-len: 2048
batch-size: 8
micro-batch-size: 1
epochs: 2
lr: 2e-4
lora-rank: 16
