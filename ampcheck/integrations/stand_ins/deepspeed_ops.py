"""Stand-ins for the extensions that DeepSpeed would compile for its optimizers.

DeepSpeed's own Python classes stay. Each class here takes the place of what a builder loads.
"""

from typing import Any

from torch import Tensor

from ampcheck.hooks.imports import after_import
from ampcheck.hooks.patching import Patches
from ampcheck.integrations.stand_ins.updates import adam_update, lion_update
from ampcheck.integrations.stand_ins.usage import USAGE
from ampcheck.virtual.limits import NotSimulated


class _Extension:
    """Its functions that only create or destroy an optimizer's native object do nothing."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("create_", "destroy_")) or name.endswith("_supported"):
            return lambda *args: False
        raise NotSimulated(f"DeepSpeed's compiled function {name}")


class _FusedAdam(_Extension):
    def multi_tensor_adam(self, chunk: int, flag: Tensor, tensors: Any, *settings: Any) -> None:
        lr, beta1, beta2, eps, step, is_adamw, corrects_bias, weight_decay = settings
        for gradient, weight, average, squares in zip(*tensors, strict=True):
            adam_update(
                weight.data,
                gradient,
                average,
                squares,
                lr=lr,
                betas=(beta1, beta2),
                eps=eps,
                weight_decay=weight_decay,
                step=step,
                is_adamw=is_adamw,
                corrects_bias=corrects_bias,
            )


class _CpuAdam(_Extension):
    def create_adam(self, *settings: Any) -> None:
        *_, self._is_adamw, _logs = settings

    def adam_update(self, number: int, *arguments: Any) -> None:
        step, lr, beta1, beta2, eps, weight_decay, corrects_bias, *tensors = arguments
        adam_update(
            *tensors,
            lr=lr,
            betas=(beta1, beta2),
            eps=eps,
            weight_decay=weight_decay,
            step=step,
            is_adamw=self._is_adamw,
            corrects_bias=corrects_bias,
        )


class _Lion(_Extension):
    def multi_tensor_lion(self, chunk: int, flag: Tensor, tensors: Any, *settings: Any) -> None:
        lr, beta1, beta2, step, weight_decay = settings
        for gradient, weight, average in zip(*tensors, strict=True):
            self.lion_update(
                0, step, lr, beta1, beta2, weight_decay, weight.data, gradient, average
            )

    def lion_update(self, number: int, step: int, *arguments: Any) -> None:
        lr, beta1, beta2, weight_decay, *tensors = arguments
        lion_update(*tensors, lr=lr, betas=(beta1, beta2), weight_decay=weight_decay)


class _CpuAdagrad(_Extension):
    def adagrad_update(self, number: int, step: int, *arguments: Any) -> None:
        lr, eps, weight_decay, weight, gradient, squares = arguments
        decayed = gradient.float().add(weight, alpha=weight_decay)
        squares.addcmul_(decayed, decayed)
        weight.sub_(lr * gradient / (squares.sqrt() + eps))


class _Lamb(_Extension):
    def lamb(self, weight: Tensor, copy: Tensor, *arguments: Any) -> Tensor:
        """Returns the trust ratio. `copy` is the 16-bit weight, or empty."""
        average, squares, gradient, lr, beta1, beta2, most, least, eps, scale, *rest = arguments
        step, is_eps_outside, corrects_bias, weight_decay = rest
        gradient = gradient.float() / scale
        average.lerp_(gradient, 1 - beta1)
        squares.lerp_(gradient.square(), 1 - beta2)
        root = squares.sqrt() + eps if is_eps_outside else (squares + eps).sqrt()
        change = (average / root).add(weight, alpha=weight_decay)
        size, of_change = weight.norm(), change.norm()
        trust: Tensor = (size / of_change).clamp(least, most).where(size * of_change != 0, 1.0)
        if corrects_bias:
            lr *= (1 - beta2**step) ** 0.5 / (1 - beta1**step)
        weight.sub_(lr * trust * change)
        if copy.numel():
            copy.data.copy_(weight)
        return trust


_EXTENSIONS = {
    "fused_lamb": _Lamb,
    "fused_adam": _FusedAdam,
    "cpu_adam": _CpuAdam,
    "fused_lion": _Lion,
    "cpu_lion": _Lion,
    "cpu_adagrad": _CpuAdagrad,
}


def install(patches: Patches, refuses_others: bool) -> None:
    """Without `refuses_others`, DeepSpeed compiles any other extension as it usually does."""

    def load(original: Any, builder: Any, *args: Any, **kwargs: Any) -> Any:
        if builder.name in _EXTENSIONS:
            USAGE.libraries.add(f"DeepSpeed's {builder.name}")
            return _EXTENSIONS[builder.name]()
        if refuses_others:
            raise NotSimulated(f"DeepSpeed's compiled {builder.name}")
        return original(builder, *args, **kwargs)

    after_import(
        patches,
        "deepspeed.ops.op_builder.builder",
        lambda module: patches.wrap(module.OpBuilder, "load", load),
    )
