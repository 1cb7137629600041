"""Hugging Face models in and out. Importing this registers the quantizer with transformers."""

from shardq.hf.fill import load_weights_
from shardq.hf.load import from_pretrained
from shardq.hf.quantizer import NF4Config
from shardq.hf.save import export

__all__ = ["NF4Config", "export", "from_pretrained", "load_weights_"]
