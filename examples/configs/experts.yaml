# A mixture of 128 experts on one card of 24 GB or more:
#   shardq --config examples/configs/experts.yaml --data chats.jsonl
# On several cards, add --expert-parallel with their number.
model: Qwen/Qwen3-30B-A3B
out: runs/experts
seq-len: 4096
batch-size: 4
micro-batch-size: 1
epochs: 1
lr: 1e-4
lora-rank: 16
# Each expert has its own adapter and sees few of the tokens, so a low rank serves.
expert-rank: 4
optimizer: adamw-8bit
