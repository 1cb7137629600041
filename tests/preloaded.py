"""What the server in `tests.jobs` imports for the jobs that it forks."""

import gc

import matplotlib.figure  # noqa: F401
import torch.distributed.run  # noqa: F401
from transformers import AutoTokenizer, LlamaForCausalLM  # noqa: F401

import shardq.finetune.command  # noqa: F401

gc.freeze()
