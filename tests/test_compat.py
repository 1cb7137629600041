"""A private API that torch or transformers renames costs one feature, and never the import."""

import ast
import os
import subprocess
import sys
from pathlib import Path

import pytest

import shardq
from shardq._compat.lookup import find

# The libraries still need their own names, so these are hidden from shardq's lookups alone.
ALL_RENAMED = """
import importlib.util, pkgutil, sys

resolve, hidden = pkgutil.resolve_name, []

def renamed(path):
    if sys._getframe(1).f_globals["__name__"] != "shardq._compat.lookup":
        return resolve(path)
    hidden.append(path)
    return resolve(path + "_renamed" if len(hidden) % 2 else path.replace(":", "_renamed:"))

pkgutil.resolve_name = renamed
import shardq, torch

shardq.save_checkpoint
assert any(path.startswith("torch") for path in hidden)
if all(map(importlib.util.find_spec, ["transformers", "peft"])):
    shardq.from_pretrained, shardq.NF4Config
    assert any(path.startswith("transformers") for path in hidden)
try:
    shardq.to_nf4(torch.ones(2, 64))
except RuntimeError as error:
    print(error)
"""


def test_import_outlives_the_loss_of_every_private_name():
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", ALL_RENAMED]
    output = subprocess.check_output(command, env=environment, text=True)
    assert "shardq needs torch:" in output and "install an earlier torch" in output


def test_no_private_name_is_imported_behind_the_lookups_back():
    imported = []
    for path in Path(shardq.__file__).parent.rglob("*.py"):
        for node in ast.parse(path.read_text(encoding="utf-8")).body:
            if isinstance(node, ast.Import | ast.ImportFrom):
                source = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                imported += [(path.name, source + alias.name) for alias in node.names]
    theirs = [(file, name) for file, name in imported if name.startswith(("torch", "transformers"))]
    assert theirs and not [(file, name) for file, name in theirs if "._" in name]


@pytest.mark.parametrize("path", ["torch:_C._gone", "torch._gone:name"])
def test_a_missing_name_is_false_and_says_what_to_do(path):
    assert not find(path)
    with pytest.raises(RuntimeError, match=f"needs {path} .* Upgrade shardq.*2.11 to 2.16"):
        find(path)()
