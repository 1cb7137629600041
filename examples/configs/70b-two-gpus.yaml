# A 70B model on two cards of 40 GB or more:
#   shardq --config examples/configs/70b-two-gpus.yaml --data chats.jsonl
model: meta-llama/Llama-3.3-70B-Instruct
out: runs/70b
seq-len: 2048
batch-size: 8
micro-batch-size: 1
epochs: 1
lr: 1e-4
lora-rank: 16
save-every: 50
