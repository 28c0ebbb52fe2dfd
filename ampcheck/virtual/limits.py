"""What the virtual GPU cannot run, told apart from faults in the code that it runs."""

import re
import traceback
from pathlib import Path

import torch

from ampcheck.errors import InputError

_OLDEST, _NEWEST = (2, 9), (2, 14)
_PRIVATE_APIS = """
    _C._IncludeDispatchKeyGuard _C._ExcludeDispatchKeyGuard _C._DisableTorchDispatch
    _C._DisableAutocast _C._dispatch_has_kernel_for_dispatch_key _C._current_autograd_node
    _C._current_graph_task_id _C._group_tensors_by_device_and_dtype library._scoped_library
    autograd._engine_run_backward autograd._get_sequence_nr serialization._package_registry
    amp.GradScaler._unscale_grads_ amp.GradScaler._lazy_init_scale_growth_tracker
    compiler.set_stance accelerator.memory backends.cudnn.conv
"""
_NEEDS_A_DRIVER = {
    r"Could not run '([\w:.]+)' with arguments from the 'CPU' backend": "the CUDA-only op {}",
    r"must be (?:a|on) CUDA|Expected \S+is_cuda\(\)": "a CUDA extension",
    r"not compiled with CUDA|no NVIDIA driver|CUDA driver|libcuda\.so": "a call to the CUDA driver",
}
_PACKAGES = {
    "triton": "a Triton kernel",
    "cpp_extension": "a CUDA extension",
    "cupy": "CuPy",
    "flex_attention": "flex_attention",
    "_higher_order_ops": "a compiled operator such as torch.cond",
}


class NotSimulated(RuntimeError):
    def __init__(self, feature: str) -> None:
        super().__init__(f"The virtual GPU cannot simulate {feature}.")
        self.feature = feature


def refuse_nested(tensors: list[torch.Tensor]) -> None:
    """They have no one storage to mark with a device, and no shape to price."""
    if any(tensor.is_nested for tensor in tensors):
        raise NotSimulated("nested tensors")


def unsimulated_feature(error: BaseException) -> str | None:
    """What the error shows to be missing from the virtual GPU, if that is its cause."""
    if isinstance(error, NotSimulated):
        return error.feature
    for frame in traceback.extract_tb(error.__traceback__):
        for part in Path(frame.filename).with_suffix("").parts[-4:]:
            if part in _PACKAGES:
                return _PACKAGES[part]
    for pattern, feature in _NEEDS_A_DRIVER.items():
        if match := re.search(pattern, str(error)):
            return feature.format(*match.groups())
    return None


def torch_release() -> tuple[int, ...]:
    return tuple(int(part) for part in re.findall(r"\d+", torch.__version__)[:2])


def untested_torch() -> str | None:
    """A warning for a release outside the tested range."""
    if _OLDEST <= torch_release() <= _NEWEST:
        return None
    return "ampcheck is tested with torch {}.{} to {}.{}, and this is {}.".format(
        *_OLDEST, *_NEWEST, torch.__version__
    )


def require_private_apis() -> None:
    for path in _PRIVATE_APIS.split():
        owner: object = torch
        for name in path.split("."):
            owner = getattr(owner, name, None)
        if owner is None:
            raise InputError(
                f"torch {torch.__version__} lacks torch.{path}, which ampcheck needs. "
                "Install a torch from {}.{} to {}.{}, or a newer ampcheck.".format(
                    *_OLDEST, *_NEWEST
                )
            )
