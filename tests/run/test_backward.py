"""Backward passes compute in the format of their run."""

import pytest
import torch
from checking import examine, write_model

from ampcheck.hooks.patching import Patches
from ampcheck.hooks.widening import keep_everything_fp32
from ampcheck.virtual.arithmetic import replace_products


def test_a_hook_that_comes_late_still_computes_in_fp32_in_a_reference():
    weight, dtypes = torch.ones(3, requires_grad=True), []
    with Patches() as patches:
        keep_everything_fp32(patches)
        for step in range(4):
            if step == 2:
                weight.register_hook(lambda gradient: dtypes.append(gradient.half().dtype))
            weight.square().sum().backward()
        assert weight.half().dtype == torch.float32
    assert dtypes == [torch.float32] * 2
    assert weight.grad.tolist() == [8.0] * 3


def test_16_bit_data_that_a_reference_saved_is_widened_in_every_pass():
    weight = torch.ones(2, 2, requires_grad=True)
    batches = [torch.ones(2, 2), torch.ones(2, 2), torch.ones(2, 2, dtype=torch.float16)]
    with Patches() as patches:
        keep_everything_fp32(patches)
        for batch in batches:
            batch.mm(weight).sum().backward()
    assert weight.grad.tolist() == [[6.0, 6.0]] * 2


@pytest.mark.parametrize("profile", ["cpu", "a100"])
@pytest.mark.parametrize("reentrant", [True, False])
def test_a_late_checkpoint_draws_as_its_forward_pass_did(tmp_path, reentrant, profile):
    changes = f"""
        from itertools import count
        from torch.utils.checkpoint import checkpoint

        calls = count()

        def compute_loss(model, batch):
            def rest(hidden):
                return model[1:](F.dropout(hidden * torch.rand_like(hidden)))

            hidden = model[0](batch[0])
            is_late = next(calls) > 2
            if is_late:
                scores = checkpoint(rest, hidden, use_reentrant={reentrant})
                return F.cross_entropy(scores, batch[1])
            return F.cross_entropy(rest(hidden), batch[1])
    """
    losses = [
        examine(write_model(tmp_path, source), "bf16", profile, ["parity"])["parity"].series["loss"]
        for source in (changes, changes.replace("> 2", "> 99"))
    ]
    assert losses[0] == losses[1]


@pytest.mark.parametrize("has_mask", [False, True])
def test_the_cpus_attention_gets_its_own_gradients_through_fp32(has_mask):
    def gradients():
        torch.manual_seed(0)
        inputs = torch.randn(3, 2, 2, 16, 8, dtype=torch.bfloat16, requires_grad=True)
        mask = torch.randn(16, 16, dtype=torch.bfloat16) if has_mask else None
        torch.nn.functional.scaled_dot_product_attention(*inputs, mask).square().sum().backward()
        return inputs.grad

    with Patches() as patches:
        replace_products(patches)
        replaced = gradients()
    assert 0 < (replaced - gradients()).norm() < 2**-7 * replaced.norm()
