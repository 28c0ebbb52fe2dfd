"""Recognises errors that come from a limit of the virtual GPU, and not from the user's code."""

import dis
import re
import traceback
from pathlib import Path

import torch

from ampcheck.hooks.private import NEWEST_TORCH, OLDEST_TORCH, torch_release

_WANTS_A_CUDA_TENSOR = r"must be (?:a|on) CUDA|Expected \S+is_cuda\(\)"
_NEEDS_A_DRIVER = {
    r"Could not run '([\w:.]+)' with arguments from the 'CPU' backend": "the CUDA-only op {}",
    _WANTS_A_CUDA_TENSOR: "a CUDA extension",
    r"not compiled with CUDA|no NVIDIA driver|CUDA driver|libcuda\.so": "a call to the CUDA driver",
    r"no attribute '_cuda_|dummy base class|Cannot access accelerator": "a call to the CUDA driver",
    r"not linked with support for cuda|doesn't support events": "torch.Stream or torch.Event",
    r"nvidia-ml-py|NVML|nvidia-smi": "a reading from NVML, such as a GPU's temperature",
    r"'ProcessGroupNCCL'|doesn't have NCCL built in": "NCCL's own options",
    r"(?i)(?:gloo does not support|Cannot use(?= \S+ with Gloo)) ([\w.]*\w)": "the collective {}",
    r"without ATen_cuda library|not been compiled with cu": "a setting of CUDA's own libraries",
    r"__cuda_array_interface__|Storage device not recognized: cuda": "direct use of GPU memory",
    r"USE_HUB_KERNELS": "a CUDA kernel from the Hugging Face Hub",
    r"not available in CPU-only version of bitsandbytes": "a CUDA-only part of bitsandbytes",
    # Installing these would not help, and on a machine without CUDA is often impossible.
    r"No module named '(xformers|apex)": "the {} package",
    r"No module named 'flash_attn|FlashAttention\d has been toggled on": "the flash-attn package",
    r"No module named 'transformer_engine": "Transformer Engine",
}
_SPAWN = "torch/multiprocessing/spawn"
# An error that passes through one of these paths in site-packages is a limit of the simulator.
_PACKAGES = {
    # The rest of Triton defines kernels and checks their arguments, and raises on a GPU too.
    "triton/(backends|compiler|runtime/driver|runtime/interpreter)": "a Triton kernel",
    "cupy": "CuPy",
    "transformer_engine": "Transformer Engine",
    "flash_attn": "the flash-attn package",
    _SPAWN: "a process that the case spawns itself (the `world_size` setting can start ranks)",
    "torch/utils/cpp_extension": "a CUDA extension",
    "torch/_higher_order_ops/(?!flex_attention)\\w+": "a compiled operator such as torch.cond",
}


class NotSimulated(RuntimeError):
    """Raised when code uses a CUDA feature that the virtual GPU does not have."""

    def __init__(self, feature: str) -> None:
        super().__init__(feature)  # Only the feature, so that the error survives pickling.
        self.feature = feature

    def __str__(self) -> str:
        return f"The virtual GPU cannot simulate {self.feature}."


def refuse_nested(tensors: list[torch.Tensor]) -> None:
    """Refuses strided nested tensors, which have no shape that the cost model could use.

    Jagged tensors work, because only the plain tensors inside them reach the kernels.
    """
    for tensor in tensors:
        if tensor.is_nested:
            raise NotSimulated("nested tensors of the strided layout")


def unsimulated_feature(error: BaseException) -> str | None:
    """The feature that the virtual GPU lacks, if that is what caused this error."""
    if isinstance(error, NotSimulated):
        return error.feature
    return _by_traceback(error, _PACKAGES) or _by_message(str(error), _NEEDS_A_DRIVER)


def feature_that_stopped_a_test(error: BaseException) -> str | None:
    """Like `unsimulated_feature`, for an error that ended one of the user's own tests.

    Such a test is then skipped, so this is stricter: the test's own assertions, and the device
    checks in its Python code, are real failures whatever their text says.
    """
    if isinstance(error, BaseExceptionGroup):
        features = [feature_that_stopped_a_test(each) for each in error.exceptions]
        return features[0] if all(features) else None
    # `pytest.raises` may have caught the refusal, and then failed on its text.
    for each in error, error.__context__:
        if isinstance(each, NotSimulated):
            return each.feature
    # Child processes inherit the session's GPU, so an error that passes through spawn is real.
    packages = {path: feature for path, feature in _PACKAGES.items() if path != _SPAWN}
    messages = dict(_NEEDS_A_DRIVER)
    if _was_raised_by_python_outside_torch(error):
        del messages[_WANTS_A_CUDA_TENSOR]
        if isinstance(error, AssertionError):
            messages.clear()
    if "Traceback (most recent call last)" in str(error):
        return feature_that_stopped_a_child(str(error))
    if feature := _by_traceback(error, packages) or _by_message(str(error), messages):
        return feature
    return feature_that_stopped_a_test(error.__cause__) if error.__cause__ else None


def feature_that_stopped_a_child(output: str) -> str | None:
    """The same for a child process, from the traceback that it printed or passed on."""
    if found := re.search(r"NotSimulated: The virtual GPU cannot simulate (.+?)\.(?!\w)", output):
        return found[1]
    # Its warnings and the source lines in its traceback may mention anything.
    errors = "\n".join(re.findall(r"\b(?:Runtime|Attribute|ModuleNotFound)Error: .*", output))
    patterns = {key: name for key, name in _NEEDS_A_DRIVER.items() if key != _WANTS_A_CUDA_TENSOR}
    return _by_message(errors, patterns)


def _was_raised_by_python_outside_torch(error: BaseException) -> bool:
    last = error.__traceback__
    if last is None:
        return False
    while last.tb_next is not None:
        last = last.tb_next
    code = last.tb_frame.f_code
    is_in_torch = Path(code.co_filename).is_relative_to(Path(torch.__file__).parent)
    return not is_in_torch and dis.opname[code.co_code[last.tb_lasti]] == "RAISE_VARARGS"


def _by_traceback(error: BaseException, packages: dict[str, str]) -> str | None:
    for frame in traceback.extract_tb(error.__traceback__):
        for package, feature in packages.items():
            if re.search(rf"/(site|dist)-packages/{package}[/.]", Path(frame.filename).as_posix()):
                return feature
    return None


def _by_message(message: str, patterns: dict[str, str]) -> str | None:
    for pattern, feature in patterns.items():
        if match := re.search(pattern, message):
            return feature.format(*match.groups())
    return None


def untested_torch() -> str | None:
    """Returns a warning if the installed torch is outside the tested range of releases."""
    if OLDEST_TORCH <= torch_release() <= NEWEST_TORCH:
        return None
    return "ampcheck is tested with torch {}.{} to {}.{}, and this is {}.".format(
        *OLDEST_TORCH, *NEWEST_TORCH, torch.__version__
    )
