"""Records the probes on a real GPU, and holds the virtual GPU to such a recording.

    python recordings/arithmetic/fidelity.py                      # against the H200
    python recordings/arithmetic/fidelity.py --record mine.json   # on a GPU; needs only torch
    python recordings/arithmetic/fidelity.py mine.json --profile a100

A probe agrees if it raises on both or on neither, and each result and gradient has the same dtype,
is finite on both or on neither, and is as far from float64: within a factor of 3, or both errors
are within two roundings.
"""

import argparse
import json
import math
import re
import sys
import warnings
from dataclasses import replace
from pathlib import Path

import torch
from probes import PROBES, matmul_switch

H200 = Path(__file__).with_name("h200.json")
# The inputs' dtype, autocast's dtype, and the relative size of one rounding.
SETTINGS = {
    "half": (torch.float16, None, 2**-11),
    "bfloat16": (torch.bfloat16, None, 2**-8),
    "autocast_fp16": (torch.float32, torch.float16, 2**-11),
    "autocast_bf16": (torch.float32, torch.bfloat16, 2**-8),
    "tf32": (torch.float32, None, 2**-11),  # The libraries may or may not use it for a shape.
}
SLACK = 0.01
"""The share of probes that may disagree: cuBLAS and cuDNN choose kernels by unpublished rules."""


class Inputs:
    """The same values on every device and, once rounded to `rounding`, in every dtype."""

    def __init__(self, device, rounding, exact=False):
        self.device, self.rounding, self.exact = device, rounding, exact
        self.dtype = torch.float64 if exact else rounding
        self.random = torch.Generator().manual_seed(0)
        self.leaves = []

    def _leaf(self, values, rounding):
        dtype = torch.float64 if self.exact else rounding
        self.leaves.append(values.to(rounding).to(self.device, dtype).requires_grad_())
        return self.leaves[-1]

    def __call__(self, *shape):
        return self._leaf(torch.randn(shape, generator=self.random), self.rounding)

    def wide(self, *shape):
        return self._leaf(torch.randn(shape, generator=self.random), torch.float32)

    def positive(self, *shape):
        return self._leaf(torch.rand(shape, generator=self.random), self.rounding)

    def definite(self, size):
        root = torch.randn(size, size, generator=self.random)
        return self._leaf(root @ root.T / size + torch.eye(size), self.rounding)

    def zeros(self, *shape):
        return torch.zeros(shape, dtype=self.dtype, device=self.device)

    def halves(self, size):
        return (torch.arange(size) < size // 2).mul(2).sub(1)[:, None].to(self.device, self.dtype)

    def index(self, limit, *shape):
        return torch.randint(limit, shape, generator=self.random).to(self.device)

    def module(self, module):
        for weight in module.parameters():
            weight.data = torch.randn(weight.shape, generator=self.random) / 8
        module.to(self.rounding).to(self.device, self.dtype)
        self.leaves += module.parameters()
        return module


def tensors(probe, inputs, autocast):
    """The results, then the inputs' gradients under a positive, seeded upstream gradient."""
    with torch.autocast("cuda", autocast, enabled=autocast is not None):
        results = probe(inputs)
    results = list(results) if isinstance(results, tuple) else [results]
    found = {f"result {n}": result for n, result in enumerate(results)}
    if results[0].requires_grad:
        upstream = torch.rand(results[0].shape, generator=inputs.random).bfloat16()
        results[0].backward(upstream.to(inputs.device, results[0].dtype))
        found |= {
            f"gradient {n}": x.grad for n, x in enumerate(inputs.leaves) if x.grad is not None
        }
    return {name: tensor.detach().cpu() for name, tensor in found.items()}


def observe(probe, settings=SETTINGS):
    """In each setting: what the probe raised, or each tensor's dtype and error against float64."""
    seen, exact = {}, {}
    for setting in settings:
        dtype, autocast, _ = SETTINGS[setting]
        try:
            with matmul_switch("allow_tf32", setting == "tf32"):
                found = tensors(probe, Inputs("cuda", dtype), autocast)
        except Exception as error:
            seen[setting] = {
                "raises": f"{type(error).__name__}: {str(error).splitlines()[0][:120]}"
            }
            continue
        if dtype not in exact:
            exact[dtype] = tensors(probe, Inputs("cpu", dtype, exact=True), None)
        seen[setting] = {name: described(found[name], exact[dtype][name]) for name in found}
    return seen


def described(tensor, exact):
    error = ((tensor.double() - exact).norm() / exact.norm().clamp(min=1e-30)).item()
    dtype = str(tensor.dtype).removeprefix("torch.")
    return [dtype, float(f"{error:.3g}") if math.isfinite(error) else None]


def observe_all():
    """Every probe in every setting, on whatever `cuda` is now."""
    return {
        f"{name} {setting}": seen
        for name, probe in PROBES.items()
        for setting, seen in observe(probe).items()
    }


def disagreement(real, virtual, rounding):
    if "raises" in real or "raises" in virtual:
        same = "raises" in real and "raises" in virtual and "NotSimulated" not in virtual["raises"]
        return (
            None
            if same
            else f"real {real.get('raises', 'runs')}; virtual {virtual.get('raises', 'runs')}"
        )
    for name, (dtype, error) in real.items():
        other_dtype, other = virtual.get(name, ("missing", None))
        if None in (error, other):
            close = error is other
        else:
            close = max(error, other) <= max(2 * rounding, 3 * min(error, other))
        if dtype != other_dtype or not close:
            shown = ["not finite" if e is None else f"off by {e:g}" for e in (error, other)]
            return f"{name}: real {dtype} {shown[0]}; virtual {other_dtype} {shown[1]}"
    return None


def disagreements(recorded, profile):
    """How the virtual GPU of this profile differs from a recording, by probe and setting."""
    import ampcheck

    with ampcheck.virtual_gpu(profile):
        virtual = observe_all()
    found = {
        key: disagreement(real, virtual[key], SETTINGS[key.split()[1]][2])
        for key, real in recorded.items()
    }
    return {key: how for key, how in found.items() if how}


def profile_for(path, name):
    """The profile of this name, under the release of torch that made the recording."""
    from ampcheck.hardware.catalog import find_profile

    release = re.search(r"torch (\d+)\.(\d+)", json.loads(path.read_text())["on"])
    return replace(find_profile(name), torch_release=tuple(map(int, release.groups())))


def read(path):
    return json.loads(path.read_text())["probes"]


def record(path):
    lines = ",\n".join(f"{json.dumps(k)}: {json.dumps(seen)}" for k, seen in observe_all().items())
    about = json.dumps(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    path.write_text(f'{{"on": {about}, "probes": {{\n{lines}\n}}}}\n')


def score(path, profile):
    recorded = read(path)
    wrong = disagreements(recorded, profile_for(path, profile))
    for key, how in wrong.items():
        print(f"{key}: {how}")
    print(f"{len(recorded) - len(wrong)} of {len(recorded)} probes agree with the real GPU")
    sys.exit(len(wrong) > len(recorded) * SLACK)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("recording", nargs="?", type=Path, default=H200)
    parser.add_argument("--record", type=Path, metavar="FILE")
    parser.add_argument("--profile", default="h100", help="the card that made the recording")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    if options.record:
        record(options.record)
    else:
        score(options.recording, options.profile)
