"""Names ops as the user wrote them: `linear` and `.half()`, not `addmm` and `_to_copy`."""

import re
from typing import Any

from torch.overrides import TorchFunctionMode

from ampcheck.hooks.ops import in_backward

CAST = "a cast"
_CASTS = {"to", "type", "type_as", "half", "bfloat16", "float", "copy_"}
_USUAL_SOURCES = {
    **dict.fromkeys(["mm", "bmm", "mv", "dot"], "matmul"),
    **dict.fromkeys(["addmm", "addmv"], "linear"),
    "to_copy": CAST,
    "local_scalar_dense": "item",
    "truediv": "div",
    "scaled_dot_product_flash_attention_for_cpu": "scaled_dot_product_attention",
    "allreduce": "all_reduce",
    **dict.fromkeys(["index", "getitem", "setitem", "index_put"], "indexing"),
}


def usual_name(name: str) -> str:
    """Returns the name that users know an aten op or a special method by, such as "matmul"."""
    name = re.sub(r"^__[ri](?=add|sub|mul|truediv|pow|matmul)", "", name).strip("_")
    name = re.sub(r"^(native_|foreach_|safe_)|_(forward|backward)(_data)?$", "", name)
    return _USUAL_SOURCES.get(name, name)


class CallNames(TorchFunctionMode):
    """Tracks which torch function the Python code is calling while an aten op runs."""

    def __init__(self) -> None:
        super().__init__()
        self._called: str | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        before, self._called = self._called, getattr(func, "__name__", None)
        try:
            return func(*args, **(kwargs or {}))
        finally:
            self._called = before

    def name_of(self, op: str) -> str:
        """Returns the op's name for a message. Autocast's casts are named after the calling op."""
        if self._called is None or self._called == "apply" or in_backward():
            return usual_name(op)
        return CAST if self._called in _CASTS else usual_name(self._called.partition(".")[0])
