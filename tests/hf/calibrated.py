"""Batches to calibrate tiny models on, and how far a model is from the dense one."""

import torch
from transformers import AutoModelForCausalLM


def batches(seed=0, count=5):
    """Few distinct tokens, so that, as in real text, some directions matter far more."""
    return list(torch.randint(3, 12, (count, 2, 48), generator=torch.Generator().manual_seed(seed)))


def logit_error(model, path, device):
    """On tokens that calibration has not seen. The median, as a rare change of expert is large."""
    ids = torch.cat(batches(seed=1, count=2)).to(device)
    dense = AutoModelForCausalLM.from_pretrained(path).to(device)
    with torch.no_grad():
        return (model(ids).logits - dense(ids).logits).square().mean(-1).median()


def share_of_equal_bytes(ours, theirs):
    assert ours.keys() == theirs.keys()
    same = [ours[key] == theirs[key] for key in ours if ours[key].dtype == torch.uint8]
    return float(min(each.float().mean() for each in same))
