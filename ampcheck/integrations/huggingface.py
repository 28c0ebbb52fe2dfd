"""Makes Hugging Face's libraries use their plain torch layers on a virtual GPU."""

import importlib.util
import os
import sys
from functools import partial
from typing import Any

from ampcheck.hooks.patching import Patches


def install(patches: Patches) -> None:
    # transformers would download compiled CUDA kernels in place of its plain layers.
    patches.callback(_put_back, "USE_HUB_KERNELS", os.environ.get("USE_HUB_KERNELS"))
    os.environ["USE_HUB_KERNELS"] = "NO"
    if "triton" in sys.modules:
        patches.set(importlib.util, "find_spec", partial(_find_spec, importlib.util.find_spec))


def _find_spec(original: Any, name: str, package: str | None = None) -> Any:
    """Replaces `importlib.util.find_spec`, to hide Triton from transformers.

    Hugging Face's libraries then use the plain torch versions of their Triton kernels. In Triton's
    interpreter, TRL's loss would take seconds for one short sentence.
    """
    caller = sys._getframe(1).f_globals.get("__name__", "")
    if name == "triton" and caller.startswith("transformers."):
        return None
    return original(name, package)


def _put_back(name: str, value: str | None) -> None:
    os.environ.pop(name, None)
    if value is not None:
        os.environ[name] = value
