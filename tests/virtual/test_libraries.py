"""Code that would reach for a driver, or for another device, runs on the virtual GPU."""

import os
import threading

import pytest
import torch
from torch import nn

from ampcheck import virtual_gpu
from ampcheck.virtual.limits import unsimulated_feature

pytestmark = pytest.mark.filterwarnings("ignore")


def test_hub_kernels_and_apples_gpu_are_hidden_only_while_it_is_open(monkeypatch):
    monkeypatch.delenv("USE_HUB_KERNELS", raising=False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    with virtual_gpu("t4"):
        assert (os.environ["USE_HUB_KERNELS"], torch.backends.mps.is_available()) == ("NO", False)
    assert "USE_HUB_KERNELS" not in os.environ and torch.backends.mps.is_available()


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("transformer_engine.pytorch", "Transformer Engine"),
    ],
)
def test_an_engine_that_cannot_be_checked_is_named(module, name):
    with virtual_gpu("h100"), pytest.raises(RuntimeError) as caught:
        type("Engine", (nn.Module,), {"__module__": module})()
    assert unsimulated_feature(caught.value) == name
    assert unsimulated_feature(ModuleNotFoundError(f"No module named '{module}'")) == name


class WithPositions(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, x):
        return self.layer(nn.functional.gelu(self.layer(x))), torch.arange(4, device=x.device)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="torch 2.16 has no TorchScript")
def test_a_scripted_module_follows_autocast_call_after_call():
    with virtual_gpu("t4"):
        model = torch.jit.script(WithPositions()).cuda()
        for _ in range(3):  # TorchScript optimises after the first call.
            with torch.autocast("cuda"):
                output, positions = model(torch.ones(2, 4).cuda())
            (output * positions).sum().backward()
            assert output.dtype == torch.float16


def test_a_thread_can_still_pin_after_the_gpu_has_closed():
    started, closed, pinned = threading.Event(), threading.Event(), []

    def pin():
        started.set()
        closed.wait()
        pinned.append(torch.ones(1).pin_memory())

    with virtual_gpu("t4"):
        (thread := threading.Thread(target=pin)).start()
        started.wait()
    closed.set()
    thread.join()
    assert pinned == [1]


def test_a_four_bit_layer_of_bitsandbytes_trains_its_input():
    with virtual_gpu("a100"):
        bnb = pytest.importorskip("bitsandbytes", exc_type=ModuleNotFoundError)
        layer = bnb.nn.Linear4bit(64, 64, False, torch.bfloat16, quant_type="nf4")
        weight, x = layer.weight.detach().clone(), torch.eye(64, device="cuda", requires_grad=True)
        (output := layer.cuda()(x)).sum().backward()
        assert (layer.weight.dtype, layer.weight.is_cuda) == (torch.uint8, True)
        assert (output.T.cpu() - weight).norm() < 0.15 * weight.norm()
        assert x.grad.is_cuda


@pytest.mark.parametrize("method", ["SFT", "DPO"])
def test_trl_trains_lora_weights_with_its_default_loss(method, tmp_path):
    with virtual_gpu("h100"):
        trl, peft, datasets = map(pytest.importorskip, ("trl", "peft", "datasets"))
        from tokenizers import Tokenizer, models, pre_tokenizers
        from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

        words = Tokenizer(models.WordLevel({w: n for n, w in enumerate(["end", *"abc"])}, "end"))
        words.pre_tokenizer = pre_tokenizers.Whitespace()
        sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
        rows = {"prompt": ["a b "] * 4, "chosen": ["c c "] * 4, "rejected": ["a "] * 4}
        trainer = getattr(trl, f"{method}Trainer")(
            model=LlamaForCausalLM(LlamaConfig(vocab_size=8, num_hidden_layers=1, **sizes)),
            processing_class=PreTrainedTokenizerFast(tokenizer_object=words, eos_token="end"),
            train_dataset=datasets.Dataset.from_dict(
                rows if method == "DPO" else {"text": rows["prompt"]}
            ),
            peft_config=peft.LoraConfig(r=2, task_type="CAUSAL_LM"),
            args=getattr(trl, f"{method}Config")(tmp_path, max_steps=2, report_to=[]),
        )
        trainer.train()
        started_at_zero = [p for name, p in trainer.model.named_parameters() if "lora_B" in name]
        assert all(each.is_cuda and each.isfinite().all() for each in started_at_zero)
        assert any(each.any() for each in started_at_zero)


@pytest.fixture
def centre_rows():
    """A tuned kernel that calls functions of Triton's and of CUDA's."""
    triton = pytest.importorskip("triton")
    globals()["tl"] = tl = triton.language  # The interpreter looks for it among the globals.
    globals()["libdevice"] = libdevice = pytest.importorskip("triton.language.extra.libdevice")

    @triton.autotune([triton.Config({}, num_warps=n) for n in (1, 2)], key=[])
    @triton.jit
    def kernel(rows, out, WIDTH: tl.constexpr, IN_BFLOAT16: tl.constexpr):
        at = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
        row = tl.load(rows + at)
        if IN_BFLOAT16:
            row = row.to(tl.bfloat16)
        tl.store(out + at, row - row.sum() / libdevice.sqrt(tl.full([1], WIDTH**2, tl.float32)))

    def launch(rows, in_bfloat16=False):
        kernel[(len(rows),)](rows, out := torch.empty_like(rows), rows.shape[1], in_bfloat16)
        return out

    return launch


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_a_triton_kernel_is_interpreted(centre_rows, dtype):
    with virtual_gpu("a100"):
        result = centre_rows(torch.arange(8, dtype=dtype, device="cuda").view(2, 4))
        assert (result.dtype, result.tolist()) == (dtype, [[-1.5, -0.5, 0.5, 1.5]] * 2)


def test_bfloat16_arithmetic_in_triton_is_refused_and_not_miscomputed(centre_rows):
    with virtual_gpu("a100"), pytest.raises(Exception, match="bfloat16") as caught:
        centre_rows(torch.ones(2, 4, device="cuda"), in_bfloat16=True)
    assert "Triton kernel" in unsimulated_feature(caught.value)


def test_a_cpu_tensor_given_to_a_triton_kernel_is_the_callers_fault(centre_rows):
    with virtual_gpu("a100"), pytest.raises(ValueError, match="cpu tensor") as caught:
        centre_rows(torch.ones(2, 4))
    assert unsimulated_feature(caught.value) is None


def test_a_wrongly_defined_triton_kernel_is_its_authors_fault():
    triton = pytest.importorskip("triton")
    with virtual_gpu("a100"), pytest.raises((AssertionError, TypeError)) as caught:
        triton.jit("not a function")
    assert unsimulated_feature(caught.value) is None


def test_timing_a_triton_kernel_is_beyond_the_simulator():
    testing = pytest.importorskip("triton.testing")
    with virtual_gpu("a100"), pytest.raises(Exception) as caught:
        testing.do_bench(lambda: None)
    assert unsimulated_feature(caught.value) == "a Triton kernel"
