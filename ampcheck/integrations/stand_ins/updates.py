"""The arithmetic of fused optimizers, which compute in FP32 whatever dtypes they store."""

from torch import Tensor


def adam_update(
    weight: Tensor,
    gradient: Tensor,
    average: Tensor,
    squares: Tensor,
    *,
    lr: float,
    betas: tuple[float, float],
    eps: float,
    weight_decay: float,
    step: int,
    is_adamw: bool,
    corrects_bias: bool,
) -> None:
    values, gradient = weight.float(), gradient.float()
    if not is_adamw:
        gradient = gradient.add(values, alpha=weight_decay)
    first = average.float().lerp(gradient, 1 - betas[0])
    second = squares.float().lerp(gradient.square(), 1 - betas[1])
    average.copy_(first)
    squares.copy_(second)
    if corrects_bias:
        first, second = first / (1 - betas[0] ** step), second / (1 - betas[1] ** step)
    change = first / (second.sqrt() + eps)
    if is_adamw:
        change = change.add(values, alpha=weight_decay)
    weight.sub_(lr * change)


def lion_update(
    weight: Tensor,
    gradient: Tensor,
    average: Tensor,
    *,
    lr: float,
    betas: tuple[float, float],
    weight_decay: float,
) -> None:
    gradient, before = gradient.float(), average.float()
    change = before.lerp(gradient, 1 - betas[0]).sign().add(weight.float(), alpha=weight_decay)
    weight.sub_(lr * change)
    average.copy_(before.lerp(gradient, 1 - betas[1]))
