"""The stand-ins for flash_attn, xformers and apex, against their definitions."""

import importlib.metadata
import importlib.util
from copy import deepcopy
from itertools import pairwise

import pytest
import torch
from checking import assert_fault, assert_quiet, examine, write_model
from scripting import LOOP, account
from torch import nn

from ampcheck import virtual_gpu
from ampcheck.integrations.stand_ins import apex, flash_attn, xformers
from ampcheck.integrations.stand_ins.packages import provide
from ampcheck.virtual.limits import NotSimulated


@pytest.fixture
def gpu():
    torch.manual_seed(0)
    with virtual_gpu("a100") as opened:
        yield opened


def heads(*shape, dtype=torch.float16):
    return torch.randn(*shape, 16, device="cuda", dtype=dtype)


def by_definition(q, k, v, sees=lambda ahead: True, score=lambda dot, ahead, head: dot):
    """`ahead` is how far a key lies ahead of a query, when the last query is at the last key."""
    q, k, v = (each.double().cpu() for each in (q, k, v))
    result = torch.zeros_like(q)
    for head in range(q.shape[2]):
        shared = head * k.shape[2] // q.shape[2]
        for row in range(q.shape[1]):
            offsets = [key - row - k.shape[1] + q.shape[1] for key in range(k.shape[1])]
            if keys := [key for key, ahead in enumerate(offsets) if sees(ahead)]:
                dots = [(q[:, row, head] * k[:, key, shared]).sum(-1) / 4 for key in keys]
                scores = [
                    score(dot, offsets[key], head) for dot, key in zip(dots, keys, strict=True)
                ]
                weights = torch.stack(scores, 1).softmax(1)
                result[:, row, head] = (weights[..., None] * v[:, keys, shared]).sum(1)
    return result


def assert_close(seen, expected):
    torch.testing.assert_close(seen.double().cpu(), expected.double().cpu(), atol=4e-3, rtol=4e-3)


@pytest.mark.parametrize("queries, keys", [(5, 5), (2, 5), (5, 2)])
@pytest.mark.parametrize(
    "options, definition",
    [
        ({}, {}),
        ({"causal": True}, {"sees": lambda ahead: ahead <= 0}),
        ({"window_size": (1, 2)}, {"sees": lambda ahead: -1 <= ahead <= 2}),
        ({"causal": True, "window_size": (1, 1)}, {"sees": lambda ahead: -1 <= ahead <= 0}),
        ({"softcap": 0.5}, {"score": lambda dot, *_: 0.5 * (dot / 0.5).tanh()}),
        ({"alibi_slopes": [0, 1, 2, 3]}, {"score": lambda dot, ahead, h: dot - h * abs(ahead)}),
    ],
)
def test_flash_attention(gpu, queries, keys, options, definition):
    if slopes := options.get("alibi_slopes"):
        options = {"alibi_slopes": torch.tensor(slopes, device="cuda").float()}
    q, k, v = heads(2, queries, 4), heads(2, keys, 2), heads(2, keys, 2)
    with torch.autocast("cuda", torch.bfloat16):
        result = flash_attn.flash_attn_func(q, k, v, **options)
    assert result.dtype == torch.float16
    assert_close(result, by_definition(q, k, v, **definition))


def test_unpadded_sequences_attend_only_to_themselves(gpu):
    qkv, lengths = heads(2, 4, 3, 2), [2, 4]
    mask = torch.arange(4, device="cuda") < torch.tensor(lengths, device="cuda")[:, None]
    tokens, indices, offsets, longest, used = flash_attn.unpad_input(qkv, mask)
    assert (offsets.tolist(), longest, used.tolist()) == ([0, 2, 6], 4, lengths)
    result = flash_attn.flash_attn_varlen_qkvpacked_func(tokens, offsets, longest)
    padded = flash_attn.pad_input(result, indices, 2, 4)
    assert not padded[0, 2:].any()
    for row, length in enumerate(lengths):
        assert_close(padded[None, row, :length], by_definition(*qkv[None, row, :length].unbind(2)))


def test_decoding_with_a_cache_equals_one_causal_pass(gpu):
    q, k, v = heads(3, 2, 5, 2)
    caches, parts = torch.zeros_like(heads(2, 2, 8, 2)), []
    for start, end in pairwise([0, 3, 4, 5]):
        new = {"k": k[:, start:end], "v": v[:, start:end], "cache_seqlens": start, "causal": True}
        parts.append(flash_attn.flash_attn_with_kvcache(q[:, start:end], *caches, **new))
    assert_close(torch.cat(parts, 1), by_definition(q, k, v, lambda ahead: ahead <= 0))


@pytest.mark.parametrize(
    "profile, dtype, told", [("t4", torch.float16, "Ampere"), ("a100", torch.float32, "fp16 and")]
)
def test_flash_attention_refuses(profile, dtype, told):
    with virtual_gpu(profile), pytest.raises(RuntimeError, match=told):
        flash_attn.flash_attn_func(*heads(3, 1, 2, 1, dtype=dtype))


def test_xformers_masks(gpu):
    q, k, v = heads(3, 1, 5, 2, dtype=torch.float32)
    attention = xformers.memory_efficient_attention
    causal = attention(q, k, v, xformers.LowerTriangularMask())
    assert_close(causal, by_definition(q, k, v, lambda ahead: ahead <= 0))
    blocks = xformers.BlockDiagonalMask.from_seqlens([2, 3])
    _, second = blocks.split(attention(q, k, v, blocks))
    assert_close(second, by_definition(q[:, 2:], k[:, 2:], v[:, 2:]))
    blocks, _ = xformers.BlockDiagonalMask.from_tensor_list([q[:, :2], q[:, 2:]])
    first, _ = blocks.split(attention(q, k, v, blocks.make_causal()))
    assert_close(first, causal[:, :2])
    with pytest.raises(NotSimulated, match=r"BlockDiagonalMask\.make_local_attention"):
        blocks.make_local_attention(2)
    with pytest.raises(NotImplementedError, match="multiple of 8"):
        attention(q, k, v, q.new_zeros(1, 2, 5, 5))


@pytest.mark.parametrize("is_adamw", [True, False])
def test_fused_adam_is_torchs(gpu, is_adamw):
    layers = [layer := nn.Linear(4, 4).cuda(), deepcopy(layer)]
    plain = torch.optim.AdamW if is_adamw else torch.optim.Adam
    optimizers = [
        apex.FusedAdam(layers[0].parameters(), 0.1, weight_decay=0.1, adam_w_mode=is_adamw),
        plain(layers[1].parameters(), 0.1, weight_decay=0.1),
    ]
    for x in torch.randn(5, 3, 4, device="cuda"):
        for layer, optimizer in zip(layers, optimizers, strict=True):
            optimizer.zero_grad()
            layer(x).square().sum().backward()
            optimizer.step()
    torch.testing.assert_close(layers[0].weight, layers[1].weight)


@pytest.mark.parametrize(
    "fused, plain", [(apex.FusedLayerNorm, nn.LayerNorm), (apex.FusedRMSNorm, nn.RMSNorm)]
)
def test_fused_norms_give_the_autocast_dtype(gpu, fused, plain):
    x = heads(3, dtype=torch.float32)
    with torch.autocast("cuda"):
        result = fused(16).cuda()(x)
    assert result.dtype == torch.float16
    assert_close(result, plain(16).cuda()(x))


def test_a_provided_library_looks_installed_and_names_what_it_lacks():
    before = importlib.util.find_spec("flash_attn")
    with virtual_gpu("a100") as gpu:
        provide(gpu.patches, ["flash_attn"])
        from flash_attn.layers.rotary import apply_rotary_emb

        assert importlib.metadata.version("flash-attn").startswith("2.")
        with pytest.raises(NotSimulated, match=r"flash_attn\.layers\.rotary\.apply_rotary_emb"):
            apply_rotary_emb()
    assert importlib.util.find_spec("flash_attn") == before


ATTENTION = """
    {}

    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            self.qkv, self.norm = nn.Linear(2, 24), nn.LayerNorm(8)

        def forward(self, x):
            q, k, v = self.qkv(x.unflatten(1, (8, 2))).unflatten(-1, (3, 1, 8)).unbind(2)
            q = self.norm(q).to(v.dtype) if FIXED else self.norm(q)
            return flash_attn_func(q, k, v)[:, 0, 0]  # fault

    make_model = Attention
"""


def test_a_required_library_gets_its_stand_in(tmp_path):
    changes = ATTENTION.format("from flash_attn import flash_attn_func")
    assert_fault(tmp_path, changes, "runs", "dtype-mismatch", steps=4)
    covered = examine(tmp_path / "model.py", checks=["runs"], steps=3)["runs"].series["covered"]
    assert covered["stand_ins"] == "flash_attn"


@pytest.mark.skipif(importlib.util.find_spec("flash_attn"), reason="flash_attn is installed")
def test_an_optional_import_keeps_its_fallback_and_that_fallbacks_fault(tmp_path):
    optional = """try:
        from flash_attn import flash_attn_func
    except ImportError:
        def flash_attn_func(q, k, v):
            return v.masked_fill(q > 9, -1e9)  # flash_attn_func would not overflow."""
    path = write_model(tmp_path, ATTENTION.format(optional), fixed=True)
    verdict = examine(path, checks=["runs"], steps=3)["runs"]
    assert (verdict.outcome, verdict.findings[0].code) == ("failed", "constant-overflow")


def test_transformers_flash_attention_on_padded_text(tmp_path):
    pytest.importorskip("transformers")
    changes = """
    from transformers import AutoModelForCausalLM, LlamaConfig

    def make_model():
        sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
        config = LlamaConfig(vocab_size=32, num_hidden_layers=1, **sizes)
        return AutoModelForCausalLM.from_config(config, attn_implementation="flash_attention_2")

    def make_data():
        return list(torch.randint(32, (4, 3, 8)))

    def compute_loss(model, ids):
        mask = torch.arange(8, device=ids.device) < torch.tensor([[8], [5], [3]], device=ids.device)
        return model(ids, attention_mask=mask, labels=ids.masked_fill(~mask, -100)).loss
    """
    checks = ["runs", "parity", "gradients"]
    verdicts = examine(write_model(tmp_path, changes), "bf16", checks=checks, steps=4)
    assert_quiet(verdicts)
    assert verdicts["runs"].series["covered"]["stand_ins"] == "flash_attn"


def test_ampcheck_run_starts_again_with_a_stand_in(tmp_path):
    script = LOOP.replace("torch.optim.AdamW", "FusedAdam") + "train(epochs=1)"
    summary = account(tmp_path, f"from apex.optimizers import FusedAdam\n{script}")
    assert "stand-ins  apex" in summary and "updates    8," in summary
