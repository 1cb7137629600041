import pkgutil
import subprocess
import sys

from tests.hf.ranks import ROOT

_READ_FORMATS = """
import pkgutil, sys
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING

stock = set(sys.modules)  # transformers' registry needs its own auto classes.
import shardq.hf.formats

for module in pkgutil.iter_modules(shardq.hf.formats.__path__, "shardq.hf.formats."):
    __import__(module.name)
assert "shardq" in AUTO_QUANTIZER_MAPPING
print(*set(sys.modules) - stock)
"""


def test_file_formats_import_neither_the_fast_path_nor_any_family():
    imported = subprocess.check_output([sys.executable, "-c", _READ_FORMATS], cwd=ROOT, text=True)
    assert "shardq.hf.formats.schemes" in imported.split()
    heavy = ("shardq.hf.optimize", "shardq.hf.families", "transformers.models.", "peft")
    assert not [name for name in imported.split() if name.startswith(heavy)]


def test_what_a_model_pickled_by_release_0_1_0_names():
    for name in (
        "shardq.hf.quantizer:NF4Quantizer",
        "shardq.hf.quantizer:NF4Config",
        "shardq.hf.trainers:_count_parameters",
        "shardq.hf.as_stored:_reread",
    ):
        assert callable(pkgutil.resolve_name(name))
