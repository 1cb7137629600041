# GRPO on one GPU of 24 GB, for records with a `question` and its `answer`:
#   shardq --config examples/configs/grpo.yaml --data problems.jsonl
model: Qwen/Qwen3-8B
out: runs/8b-grpo
reward: final_answer
batch-size: 16
generations: 8
max-new-tokens: 512
seq-len: 1024
lr: 1e-5
schedule: constant
epochs: 1
eval-size: 128
eval-every: 20
save-every: 20
