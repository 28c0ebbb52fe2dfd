"""Runs `ampcheck.assert_matches_fp32` over other people's layers and functions, and times it.

    python benchmarks/functions.py modules      # torch.nn, from torch's own module_db
    python benchmarks/functions.py libraries    # kornia and torchmetrics, which must be installed
    python benchmarks/functions.py time

Each mode is checked by itself. Beside each failure stands a second opinion that uses none of the
checks' code: the error of a plain call on the virtual GPU against float64 on the CPU.
"""

import copy
import random
import statistics
import sys
import time
import warnings
from collections import Counter

import torch
from torch.utils._pytree import tree_leaves, tree_map

import ampcheck

MODES = {
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "fp16_true": torch.float16,
    "bf16_true": torch.bfloat16,
}
SAMPLES = 3
"""How many of each module's samples are drawn."""


def modules():
    from torch.testing._internal.common_modules import module_db

    for info in module_db:
        torch.manual_seed(0)
        options = {"device": "cpu", "dtype": torch.float32, "requires_grad": False}
        samples = list(info.module_inputs_func(info, training=True, **options))
        samples = [sample for sample in samples if sample.forward_input is not None]
        for index in random.Random(0).sample(range(len(samples)), min(SAMPLES, len(samples))):
            made, called = samples[index].constructor_input, samples[index].forward_input
            module = info.module_cls(*made.args, **made.kwargs)
            if info.is_lazy:
                module(*called.args, **called.kwargs)
            yield f"{info.name}[{index}]", module, called.args, called.kwargs


def libraries():
    from library_functions import calls

    for function, *args in calls():
        yield function.__name__, function, args, {}


def plain_call(function, args, kwargs, device, dtype, rounding):
    """Returns the outputs and the gradients, in float64 on the CPU."""
    leaves = []

    def placed(value):
        if isinstance(value, torch.nn.Module):
            value = copy.deepcopy(value).to(device, dtype)
            leaves.extend(value.parameters())
        elif isinstance(value, torch.Tensor) and value.is_floating_point():
            leaves.append(value.detach().to(rounding).to(device, dtype, copy=True).requires_grad_())
            return leaves[-1].clone()
        return value.to(device) if isinstance(value, torch.Tensor) else value

    function, args, kwargs = tree_map(placed, (function, args, kwargs))
    outputs = [each for each in tree_leaves(function(*args, **kwargs)) if torch.is_tensor(each)]
    gradients = ()
    if roots := [each for each in outputs if each.requires_grad]:
        generator = torch.Generator().manual_seed(0)
        seeds = [torch.randn(root.shape, generator=generator).sign().to(root) for root in roots]
        with torch.autocast("cuda", enabled=False):
            gradients = torch.autograd.grad(roots, leaves, seeds, materialize_grads=True)
    return [[each.detach().cpu().double() for each in part] for part in (outputs, gradients)]


def second_opinion(function, args, kwargs, mode):
    half, is_cast = MODES[mode], mode.endswith("_true")
    stored = half if is_cast else torch.float32
    try:
        with ampcheck.virtual_gpu("a100"):
            exact = plain_call(function, args, kwargs, "cpu", torch.float64, stored)
            with torch.autocast("cuda", half, enabled=not is_cast):
                seen = plain_call(function, args, kwargs, "cuda", stored, stored)
    except Exception as error:
        return f"raises {error!s:.90}"
    errors = [
        ", ".join(f"{(a - b).norm() / b.norm():.2g}" for a, b in zip(*pair, strict=True))
        for pair in zip(seen, exact, strict=True)
    ]
    return "errors of outputs [{}] and gradients [{}]".format(*errors)


def survey(calls):
    counts = Counter()
    for name, function, args, kwargs in calls:
        counts["calls"] += 1
        for mode in MODES:
            try:
                with warnings.catch_warnings(record=True, action="always") as caught:
                    ampcheck.assert_matches_fp32(
                        function, *args, kwargs=kwargs, profiles="a100", modes=mode
                    )
                is_doubtful = any("inconclusive" in str(each.message) for each in caught)
                counts["inconclusive" if is_doubtful else "passed"] += 1
            except AssertionError as failure:
                counts["failed"] += 1
                opinion = second_opinion(function, args, kwargs, mode)
                print(f"\n== {name}: {failure}\nA plain call: {opinion}", flush=True)
            except ampcheck.InputError as error:
                counts["cannot be checked"] += 1
                print(f"\n== {name}: {error}", flush=True)
    print(f"\n{dict(counts)}")


def timing():
    """Processor time for all four modes, beside that of one plain forward and backward pass."""
    x = torch.randn(16, 64, requires_grad=True)
    for subject in torch.nn.functional.silu, torch.nn.LayerNorm(64), torch.nn.Linear(64, 8):
        checked, plain = [], []
        for _ in range(31):
            start = time.process_time()
            ampcheck.assert_matches_fp32(subject, x, profiles="a100")
            middle = time.process_time()
            subject(x).sum().backward()
            checked.append(middle - start)
            plain.append(time.process_time() - middle)
        seconds, base = statistics.median(checked[1:]), statistics.median(plain[1:])
        print(f"{subject!r:.40}: {1000 * seconds:.0f} ms, {seconds / base:.0f} plain passes")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    if sys.argv[1] == "time":
        timing()
    else:
        survey({"modules": modules, "libraries": libraries}[sys.argv[1]]())
