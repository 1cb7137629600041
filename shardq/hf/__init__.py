"""Hugging Face models in and out. Importing this registers the quantizer with transformers."""

from shardq.hf.exports.api import export
from shardq.hf.load.fill import load_weights_
from shardq.hf.load.pretrained import from_pretrained
from shardq.hf.quantizer import NF4Config

__all__ = ["NF4Config", "export", "from_pretrained", "load_weights_"]
