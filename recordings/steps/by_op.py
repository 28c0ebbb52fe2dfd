"""Pairs the ops of a trace with the rows of ops.csv that hold their recorded time."""

import json
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from math import prod

from recorded import Step, key_of

from ampcheck.performance.cost.constants import Constants
from ampcheck.performance.cost.pricing import Pricer
from ampcheck.performance.cost.rules import kernels_of, work_of
from ampcheck.performance.cost.rules.parts import parts_of
from ampcheck.performance.cost.work import Kernel

# What the profiler and the trace call the same op.
NAMES = {
    "convolution": "cudnn_convolution cudnn_convolution_transpose _conv_depthwise2d",
    "native_batch_norm": "cudnn_batch_norm",
    "native_batch_norm_backward": "cudnn_batch_norm_backward",
    "attention": "_cudnn_attention_forward _efficient_attention_forward _flash_attention_forward",
    "attention_backward": "_cudnn_attention_backward _efficient_attention_backward "
    "_flash_attention_backward",
    "rnn": "_cudnn_rnn",
    "rnn_backward": "_cudnn_rnn_backward",
    "copy": "_to_copy clone",
    "index_put": "_index_put_impl",
    "clamp_min": "relu",
    "clamp": "hardtanh",
    "fill": "zero zeros zeros_like new_zeros ones ones_like full",
}
ALIASES = {alias: name for name, aliases in NAMES.items() for alias in aliases.split()}
BY_FIRST_SHAPES = {"mm": 2, "bmm": 2, "_grouped_mm": 2, "convolution": 2, "addmm": 3}
BY_FIRST_SHAPES["convolution_backward"] = 3


@dataclass
class Group:
    """The calls of one op at one size in one step."""

    step: Step
    key: tuple
    recorded_us: float = 0
    recorded_calls: int = 0
    kernel_name: str = ""
    traced_calls: int = 0
    kernels: Counter[Kernel] = field(default_factory=Counter)

    @property
    def is_paired(self) -> bool:
        """A step's fused kernels count as one group, however the compiler divided them."""
        as_often = self.recorded_calls == self.traced_calls or self.key == ("compiled",)
        return as_often and self.recorded_us > 0

    def estimated_us(self, constants: Constants) -> float:
        pricer = Pricer(self.step.estimate.profile, self.step.estimate.mode, constants)
        return sum(pricer.seconds(kernel) * count for kernel, count in self.kernels.items()) * 1e6


def groups_of(steps: list[Step], rows: list[dict[str, str]]) -> list[Group]:
    by_step = defaultdict(list)
    for row in rows:
        by_step[key_of(row)].append(row)
    return [group for step in steps for group in _groups(step, by_step[step.key])]


def _groups(step: Step, rows: list[dict[str, str]]) -> list[Group]:
    groups: dict[tuple, Group] = {}
    for row in rows:
        key = _key(row["op"].removeprefix("aten::"), _shapes(row["shapes"]))
        group = groups.setdefault(key, Group(step, key))
        group.recorded_us += float(row["gpu_us"])
        group.recorded_calls += int(row["calls"])
        group.kernel_name = row["longest_kernel"]
    trace = step.estimate.trace
    for number, count in Counter(trace.steady_ops).items():
        call = trace.calls[number]
        for part in parts_of(call) if work_of(call).kernels else ():
            operands = part.inputs or part.outputs
            key = _key(part.name, [operand.shape for operand in operands if operand.shape])
            group = groups.setdefault(key, Group(step, key))
            group.traced_calls += count
            for kernel in kernels_of(part):
                group.kernels[kernel] += count
    return list(groups.values())


def _shapes(text: str) -> list[list[int]]:
    """The recording cuts a long list of shapes short."""
    if not text.endswith(("]]", "[]")):
        text = text[: text.rfind("]") + 1] + "]"
    return json.loads(text)


def _key(name: str, shapes: list) -> tuple:
    name = name.removesuffix("_")
    name = ALIASES.get(name, name)
    if name.startswith(("triton_", "compiled")):
        return ("compiled",)
    if "foreach" in name or name.startswith("rnn") or name == "cat":
        return (name,)
    if name in BY_FIRST_SHAPES:
        return (name, *map(tuple, shapes[: BY_FIRST_SHAPES[name]]))
    if name.startswith("attention"):
        shapes = shapes[:1]
    return name, max(map(prod, shapes), default=1)
