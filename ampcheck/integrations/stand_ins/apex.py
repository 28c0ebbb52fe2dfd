"""Stand-ins for apex's `FusedAdam`, `FusedLayerNorm` and `FusedRMSNorm`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ampcheck.hooks import private
from ampcheck.integrations.stand_ins.updates import adam_update
from ampcheck.integrations.stand_ins.usage import USAGE
from ampcheck.virtual.placement import is_on_gpu


class FusedAdam(torch.optim.Optimizer):
    """Unlike torch's Adam, it decays weights as AdamW does, and its moments are always FP32."""

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        capturable: bool = False,
        master_weights: bool = False,
        set_grad_none: bool = True,
    ) -> None:
        if amsgrad:
            raise RuntimeError("FusedAdam does not support the AMSGrad variant.")
        if master_weights and not capturable:
            raise RuntimeError("FusedAdam has master weights only with capturable=True.")
        defaults = {"lr": lr, "bias_correction": bias_correction, "betas": betas, "eps": eps}
        super().__init__(params, defaults | {"weight_decay": weight_decay})
        self.adam_w_mode, self.master_weights = adam_w_mode, master_weights
        self.set_grad_none = set_grad_none

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        super().zero_grad(self.set_grad_none if set_to_none is None else set_to_none)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        USAGE.libraries.add("apex")
        loss = None if closure is None else closure()
        with torch.no_grad():
            for group in self.param_groups:
                group["step"] = group.get("step", 0) + 1
                for parameter in group["params"]:
                    if parameter.grad is not None:
                        self._update(parameter, group)
        return loss

    def _update(self, parameter: Any, group: dict[str, Any]) -> None:
        state = self.state[parameter]
        if not state:
            for name in "exp_avg", "exp_avg_sq":
                state[name] = torch.zeros_like(parameter, dtype=torch.float32)
            if self.master_weights:
                state["master_param"] = parameter.to(torch.float32, copy=True)
        weight = state.get("master_param", parameter)
        adam_update(
            weight,
            parameter.grad,
            state["exp_avg"],
            state["exp_avg_sq"],
            **{name: group[name] for name in ("lr", "betas", "eps", "weight_decay", "step")},
            is_adamw=self.adam_w_mode,
            corrects_bias=group["bias_correction"],
        )
        if weight is not parameter:
            parameter.copy_(weight)


def _normalise(
    function: Callable[..., Tensor], x: Tensor, shape: Sequence[int], eps: Any, *weights: Any
) -> Tensor:
    """Under autocast apex casts to the autocast dtype, where torch's norms give FP32."""
    USAGE.libraries.add("apex")
    if not is_on_gpu(x):
        return function(x, shape, *weights, eps)
    if torch.is_autocast_enabled("cuda"):
        dtype = torch.get_autocast_dtype("cuda")
        x, *weights = (None if each is None else each.to(dtype) for each in (x, *weights))  # type: ignore[assignment]
    if any(each is not None and each.dtype != x.dtype for each in weights):
        raise RuntimeError("The input and the weight of a fused norm must have the same dtype.")
    with private.no_autocast():
        return function(x, shape, *weights, eps)


class FusedLayerNorm(nn.LayerNorm):
    def __init__(
        self,
        normalized_shape: Any,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        memory_efficient: bool = False,
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine)

    def forward(self, input: Tensor) -> Tensor:
        shape = self.normalized_shape
        return _normalise(F.layer_norm, input, shape, self.eps, self.weight, self.bias)


class FusedRMSNorm(nn.RMSNorm):
    def __init__(
        self,
        normalized_shape: Any,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        memory_efficient: bool = False,
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine)

    def forward(self, x: Tensor) -> Tensor:
        return _normalise(F.rms_norm, x, self.normalized_shape, self.eps, self.weight)


_NORMS = FusedLayerNorm, FusedRMSNorm
MODULES = {
    "apex": (),
    "apex.optimizers": (FusedAdam,),
    "apex.optimizers.fused_adam": (FusedAdam,),
    "apex.normalization": _NORMS,
    "apex.normalization.fused_layer_norm": _NORMS,
}
