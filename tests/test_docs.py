"""The documentation's snippets and the torch-only example run."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import shardq

ROOT = Path(__file__).parents[1]


def run_snippets(page, **names):
    text = (ROOT / page).read_text(encoding="utf-8")
    for snippet in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(snippet, names)
    return names


def test_tensor_page():
    assert run_snippets("docs/tensor.md")["y"].shape == (4, 256)


@pytest.mark.parametrize(
    "page", ["README.md", "docs/migrating.md", "docs/training.md", "docs/generation.md"]
)
def test_pages_that_load_a_model(page, tmp_path):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 64, "intermediate_size": 128, "vocab_size": 32}
    config = LlamaConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)
    LlamaForCausalLM(config).save_pretrained(tmp_path)
    model = run_snippets(page, name=str(tmp_path))["model"]
    assert sum(type(param).__name__ == "NF4Tensor" for param in model.parameters()) == 7


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for link in re.findall(r"\]\((?!http)([^)]+)\)", page.read_text(encoding="utf-8")):
            file, _, anchor = link.partition("#")
            target = page.parent / file if file else page
            assert target.exists(), (page.name, link)
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
                slugs = [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles]
                assert anchor in slugs, (page.name, link)


def test_the_docs_name_this_release_and_no_unknown_one():
    support = (ROOT / "docs/support.md").read_text(encoding="utf-8")
    releases = re.findall(r"^\| (\d+\.\d+\.\d+) \| (.*?) \|", support, re.MULTILINE)
    assert releases[0] == (shardq.__version__, "This one")
    earlier = {number for number, _ in releases[1:]}
    assert shardq.__version__ not in earlier
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        named = re.findall(r"shardq\s(\d+\.\d+\.\d+)", page.read_text(encoding="utf-8"))
        assert set(named) <= {shardq.__version__, *earlier}, page.name


@pytest.mark.slow_on_cpu
def test_minimal_example_learns():
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    output = subprocess.check_output(
        [*launch, ROOT / "examples/minimal.py"], text=True, env=os.environ | {"PYTHONPATH": ROOT}
    )
    losses = [float(loss) for loss in re.findall(r"loss (\d+\.\d+)", output)]
    assert output.count("NF4Tensor(shape=(125, 250)") == 2
    assert losses[-1] < losses[0] / 2
