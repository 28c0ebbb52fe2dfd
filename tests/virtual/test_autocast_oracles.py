"""The virtual GPU's autocast against torch's own: its CUDA dispatcher and its test lists."""

from contextlib import contextmanager, nullcontext, suppress
from itertools import cycle

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.testing._internal.autocast_test_lists import AutocastTestLists

from ampcheck import virtual_gpu
from ampcheck.hooks.ops import tensors_in
from ampcheck.hooks.patching import Patches
from ampcheck.virtual.autocast import POLICIES

HALF, BF16, FULL, DOUBLE = torch.float16, torch.bfloat16, torch.float32, torch.float64
INPUTS = [[FULL], [HALF], [BF16], [DOUBLE], [HALF, FULL], [FULL, HALF], [HALF, BF16], [torch.int64]]
PLAIN = {"int": 1, "SymInt": 1, "float": 1.0, "number": 2, "bool": False, "str": "fro"}


def covered_by_cuda_autocast():
    names = torch._C._dispatch_get_registrations_for_dispatch_key("AutocastCUDA")
    parts = [name.removeprefix("aten::").partition(".") for name in names if "aten::" in name]
    ops = [getattr(getattr(torch.ops.aten, name), kind or "default") for name, _, kind in parts]
    # cuDNN's RNN is reached through lstm and gru, which test_fused.py covers.
    return sorted((op for op in ops if "_cudnn_rnn" not in op.name()), key=str)


COVERED = covered_by_cuda_autocast()


def test_torch_autocasts_no_op_that_the_virtual_gpu_does_not_know():
    assert len(COVERED) > 100
    assert [str(op) for op in COVERED if op not in POLICIES] == []


def arguments(op, dtypes):
    """Values of the right types. The op itself never runs, so their shapes do not matter."""
    dtypes = cycle(dtypes)

    def value(kind):
        if kind == "List[Optional[Tensor]]":
            return [torch.empty(2, dtype=torch.int64, device="cuda")]
        if kind.startswith("Optional["):
            return value(kind[9:-1]) if "Tensor" in kind or "number" in kind else None
        if kind.startswith("List["):
            return [value(kind[5:-1]), value(kind[5:-1])]
        return (
            torch.empty(2, dtype=next(dtypes), device="cuda") if kind == "Tensor" else PLAIN[kind]
        )

    return [value(str(a.type)) for a in op._schema.arguments if not a.kwarg_only]


class Arrived(Exception):
    pass


@contextmanager
def stopping_below_autocast(key, op):
    def arrive(*args, **kwargs):
        chosen = [v for v in (*args, *kwargs.values()) if isinstance(v, torch.dtype)]
        raise Arrived([tensor.dtype for tensor in tensors_in(args)], chosen)

    packet = op.overloadpacket
    siblings = [getattr(packet, name) for name in packet.overloads()]
    with Patches() as patches:
        patches.kernels(
            key, {s: arrive for s in siblings if torch._C._dispatch_has_kernel(s.name())}
        )
        yield


def what_arrives(op, dtypes, lower):
    args = arguments(op, dtypes)
    torch.set_autocast_enabled("cuda", True)
    torch.set_autocast_dtype("cuda", lower)
    try:
        op(*args)
    except Arrived as arrived:
        tensors, chosen = arrived.args
        # `norm` names its input's own dtype where it casts nothing.
        return tensors, [dtype for dtype in chosen if dtype != tensors[0] or dtype == FULL]
    except RuntimeError:
        return "refused"
    finally:
        torch.set_autocast_enabled("cuda", False)
        torch.set_autocast_dtype("cuda", HALF)


def test_every_op_gets_the_dtypes_that_cudas_dispatcher_gives_it():
    def table(device, key):
        found = {}
        with device:
            for op in (op for op in COVERED if "imname" not in str(op) and "names" not in str(op)):
                with stopping_below_autocast(key, op):
                    for dtypes in INPUTS:
                        for lower in HALF, BF16:
                            found[str(op), *dtypes, lower] = what_arrives(op, dtypes, lower)
        return found

    real = table(FakeTensorMode(), "AutogradCUDA")
    assert real["aten.mm.default", FULL, BF16] == ([BF16, BF16], [])
    assert table(virtual_gpu("a100"), "AutogradCPU") == real


LISTS = {
    "torch_fp16": (torch, HALF),
    "torch_fp32": (torch, FULL),
    "torch_need_autocast_promote": (torch, FULL),
    "torch_expect_builtin_promote": (torch, None),
    "nn_fp16": (torch._C._nn, HALF),
    "nn_fp32": (torch._C._nn, FULL),
    "linalg_fp16": (torch._C._linalg, HALF),
    "methods_fp16": (torch.Tensor, HALF),
    "methods_fp32": (torch.Tensor, FULL),
    "methods_expect_builtin_promote": (torch.Tensor, None),
}


@pytest.mark.parametrize("name", LISTS)
def test_torchs_own_test_lists(name):
    owner, expected = LISTS[name]
    with virtual_gpu("t4"):
        # cudnn_* need cuDNN itself, einsum's entry is malformed, and equal returns no tensor.
        entries = getattr(AutocastTestLists(torch.device("cuda")), name)
        entries = [e for e in entries if not e[0].startswith(("cudnn", "einsum", "equal"))]
        assert entries
        for function, args, *rest in entries:
            kwargs = next((each for each in rest if isinstance(each, dict)), {})
            with torch.autocast("cuda"):
                result = getattr(owner, function)(*args, **kwargs)
            result = result[0] if isinstance(result, tuple) else result
            assert (result.dtype, result.is_cuda) == (expected or rest[0], True), function


@pytest.mark.parametrize("dtype", [FULL, DOUBLE], ids=str)
@pytest.mark.parametrize(
    "function",
    [lambda x: torch.nn.functional.affine_grid(x, [1, 1, 4, 8], False), torch.linalg.pinv],
    ids=["affine_grid", "pinv"],
)
def test_autocast_reaches_the_matmul_inside_a_kernel(function, dtype):
    """These kernels are the same code on every device, so CPU autocast is the oracle."""
    x = torch.tensor([[[1.0, 0.3, 0.1], [0.2, 0.9, -0.4]]], dtype=dtype)
    with torch.autocast("cpu"):
        expected = function(x)
    with virtual_gpu("a100"), torch.autocast("cuda", BF16):
        result = function(x.cuda()).cpu()
    assert result.dtype == (BF16 if dtype == FULL else DOUBLE)
    torch.testing.assert_close(result, expected, rtol=0.02, atol=0.02)


def test_binary_cross_entropy_is_refused_on_the_gpu_only():
    with virtual_gpu("t4"), torch.autocast("cuda"):
        p = torch.rand(4)
        assert torch.nn.functional.binary_cross_entropy(p, p).dtype == FULL
        with pytest.raises(RuntimeError, match="unsafe to autocast"):
            torch.nn.functional.binary_cross_entropy(p.cuda(), p.cuda())


def test_each_autocast_acts_on_its_own_device():
    with virtual_gpu("a100"):
        on_cpu, on_gpu = torch.ones(2, 2), torch.ones(2, 2).cuda()
        with torch.autocast("cuda"):
            assert ((on_cpu @ on_cpu).dtype, (on_gpu @ on_gpu).dtype) == (FULL, HALF)
        with torch.autocast("cpu"):
            assert ((on_cpu @ on_cpu).dtype, (on_gpu @ on_gpu).dtype) == (BF16, FULL)


@pytest.mark.parametrize("first", [torch.no_grad, torch.inference_mode, nullcontext])
def test_the_weight_cache_behaves_as_torchs_own(first):
    """CPU autocast runs the same caching code, so it is the oracle here."""

    def observe(device):
        weight = torch.ones(2, 2, device=device, requires_grad=True)
        x = torch.ones(2, 2, device=device)
        seen = "raises"
        with torch.autocast(device, dtype=BF16):
            with first():
                x @ weight
            weight.data.mul_(2)
            with suppress(RuntimeError):
                seen = (x @ weight).requires_grad, (x @ weight).sum().item()
        with torch.autocast(device, dtype=BF16):
            return seen, (x @ weight).sum().item()

    expected = observe("cpu")
    with virtual_gpu("a100"):
        assert observe("cuda") == expected


@pytest.mark.parametrize("has_fake_kernel", [True, False])
def test_another_librarys_autocast_rule_applies(has_fake_kernel):
    name = f"ampcheck_tests::twice{has_fake_kernel:d}"
    op = torch.library.custom_op(
        name, lambda x: x * 2, mutates_args=(), schema="(Tensor x) -> Tensor"
    )
    if has_fake_kernel:
        op.register_fake(lambda x: torch.empty_like(x))
    op.register_autocast("cuda", HALF)
    with virtual_gpu("t4"):
        x = torch.ones(2).cuda()
        with torch.autocast("cuda"):
            result = op(x)
        assert (result.dtype, result.is_cuda, result.tolist()) == (HALF, True, [2, 2])
        assert op(x).dtype == FULL
