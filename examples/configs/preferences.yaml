# DPO on records with `chosen` and `rejected`, after 8b-one-gpu.yaml:
#   shardq --config examples/configs/preferences.yaml --adapter runs/8b/adapter --data pairs.jsonl
model: Qwen/Qwen3-8B
out: runs/8b-dpo
dpo-beta: 0.1
seq-len: 1024
batch-size: 8
micro-batch-size: 1
epochs: 1
lr: 5e-6
warmup: 0.1
