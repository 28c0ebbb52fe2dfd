"""Pretrained FLAN-T5 is known to overflow in fp16 on real GPUs."""

import re

import pytest
from checking import assert_quiet, examine

pytest.importorskip("transformers")

MODULE = """
import ampcheck
import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

NAME = "google/flan-t5-small"


def make_model():
    model = AutoModelForSeq2SeqLM.from_pretrained(NAME).train()
    return {}


def make_optimizer(model):
    return torch.optim.SGD(model.parameters(), lr=1e-3)


def make_data():
    tokenize = AutoTokenizer.from_pretrained(NAME)
    return [tokenize("Name a red fruit.", text_target="A cherry.", return_tensors="pt")]
"""


@pytest.mark.slow
def test_flan_t5_overflows_in_its_feed_forward_and_the_tried_fix_mends_it(tmp_path):
    path = tmp_path / "model.py"
    path.write_text(MODULE.format("model"))
    cause = examine(path, checks=["runs"], steps=2)["runs"].findings[0]
    assert (cause.code, cause.file, cause.tried) == ("forward-overflow", str(path), True)
    assert cause.module.endswith("DenseReluDense.wo")
    assert cause.library_file.endswith("modeling_t5.py")

    path.write_text(MODULE.format(re.search(r"ampcheck\.keep_fp32\(.*?\)", cause.fix)[0]))
    assert_quiet(examine(path, checks=["runs", "parity"], steps=2))
