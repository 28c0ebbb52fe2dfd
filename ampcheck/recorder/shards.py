"""Reads this rank's part of each weight without a collective, and joins the parts in a replay.

It knows FSDP2 and other DTensors, FSDP1 and DeepSpeed's ZeRO-3. A plain tensor is its own one part.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ampcheck.hooks import private
from ampcheck.integrations.fsdp import fsdp1_wrappers, is_sharded
from ampcheck.recorder.models import named_modules, plain_path
from ampcheck.run.weights import local


class Part(NamedTuple):
    """Some of one tensor's values, still on the job's device."""

    shape: list[int]
    """That of the whole tensor."""
    start: list[int] | int
    """Where the values begin: on each axis, or in the flattened tensor."""
    values: Tensor

    @property
    def whole_bytes(self) -> int:
        return math.prod(self.shape) * self.values.element_size()


def is_split(model: nn.Module) -> bool:
    """Whether other ranks hold some of the model's weights."""
    weights = model.parameters()
    return is_sharded(model) or any(
        hasattr(w, "ds_tensor") or hasattr(w, "placements") for w in weights
    )


def policy_dtype(module: Any) -> torch.dtype | None:
    """Returns the dtype in which an FSDP module computes, or None if it sets none."""
    if any(kind.__name__ == "FSDPModule" for kind in type(module).__mro__):
        policy = private.fsdp2_policy(module)
    else:
        policy = vars(module).get("mixed_precision")  # FSDP1's wrapper has it.
    return getattr(policy, "param_dtype", None)


def precision_of(model: nn.Module) -> list[str]:
    """Returns the dtypes that FSDP's policies give the model, or else those of its weights."""
    policies = [str(dtype) for each in model.modules() if (dtype := policy_dtype(each))]
    return sorted(set(policies)) or [str(each.dtype) for each in model.parameters()]


def parts_of_state(model: nn.Module) -> dict[str, Part]:
    """Returns the weights, buffers and plain tensor attributes, by the user's names for them."""
    found: dict[str, Part] = {}
    known: dict[int, Part] = {}  # A tied weight has one part, and so is saved once.
    for prefix, module in named_modules(model):
        for table in *private.tensor_tables(module), vars(module):
            for name, tensor in table.items():
                if isinstance(tensor, Tensor) and name != "_flat_param" and _has_values(tensor):
                    part = known.get(id(tensor)) or known.setdefault(id(tensor), _part_of(tensor))
                    found[f"{prefix}.{name}".removeprefix(".")] = part
    return found | dict(_parts_of_flat_parameters(model))


def _has_values(tensor: Tensor) -> bool:
    """FSDP1 leaves views of the gathered weights in each module, and frees their memory."""
    if type(tensor) is not Tensor or tensor.layout != torch.strided:
        return True
    return not tensor.is_meta and (tensor.untyped_storage().nbytes() > 0 or not tensor.numel())


def _part_of(tensor: Any) -> Part:
    if hasattr(tensor, "ds_tensor"):
        start = torch.distributed.get_rank(tensor.ds_process_group) * tensor.ds_tensor.numel()
        count = max(0, tensor.ds_numel - start)  # The last partitions are padded.
        return Part(list(tensor.ds_shape), start, tensor.ds_tensor.detach()[:count])
    if hasattr(tensor, "placements"):
        (chunk,) = tensor.__create_chunk_list__()
        return Part(list(tensor.shape), list(chunk.offsets), local(tensor.detach()))
    return Part(list(tensor.shape), [0] * tensor.dim(), tensor.detach())


def _parts_of_flat_parameters(model: nn.Module) -> Iterator[tuple[str, Part]]:
    for prefix, wrapper in fsdp1_wrappers(model):
        if (flat := private.flat_parameter_of(wrapper)) is None:
            continue
        shard = private.flat_shard(flat).detach()
        layout = zip(private.flat_layout(flat), private.flat_shapes(flat), strict=True)
        for (name, place, _), shape in layout:
            first = place.offset_in_shard or 0
            values = shard[first : first + (place.numel_in_shard or 0)]
            part = Part(list(shape), place.intra_param_start_idx or 0, values)
            yield plain_path(f"{prefix}.{name}"), part


def inside(parts: dict[str, Part], module: str) -> dict[str, Part]:
    return {
        name: part for name, part in parts.items() if not module or name.startswith(f"{module}.")
    }


def whole_bytes(parts: dict[str, Part]) -> int:
    return sum({id(part): part.whole_bytes for part in parts.values()}.values())


def saved_parts(parts: dict[str, Part]) -> dict[str, list[Any]]:
    """Returns plain data on the CPU. Saving a view would save all that it is a view of."""
    copies: dict[int, list[Any]] = {}
    for part in parts.values():
        if id(part) not in copies:
            values = part.values.as_subclass(Tensor).to("cpu", copy=True)
            copies[id(part)] = [part.shape, part.start, values]
    return {name: copies[id(part)] for name, part in parts.items()}


def joined(shards: list[dict[str, list[Any]]]) -> dict[str, Tensor] | None:
    """Returns the whole tensors, or None if some rank's part is missing.

    Where ranks differ, as in their buffers, the first shard prevails.
    """
    whole = {}
    for name, (shape, _, own) in shards[0].items():
        if own.shape == tuple(shape):
            whole[name] = own
            continue
        values, is_known = own.new_zeros(shape), own.new_zeros(shape, dtype=torch.bool)
        for _, start, part in (shard[name] for shard in reversed(shards) if name in shard):
            if isinstance(start, int):
                place: Any = slice(start, start + part.numel())
                values.view(-1)[place], is_known.view(-1)[place] = part.flatten(), True
            elif part.numel():
                place = tuple(slice(a, a + n) for a, n in zip(start, part.shape, strict=True))
                values[place], is_known[place] = part, True
        if not is_known.all():
            return None
        whole[name] = values
    return whole
