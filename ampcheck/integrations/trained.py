"""Links a model's parameter to the tensor that is trained in its place.

That is its shard under FSDP2, and a copy of its FP32 master weight under DeepSpeed.
"""

from torch import Tensor, nn

from ampcheck.hooks.tags import Tag

TRAINED_AS = Tag[Tensor]("trained_as")
IS_MANAGED = Tag[bool]("is_managed")
"""Marks an optimizer that another one steps, on tensors that are not the model's."""


def as_trained(parameter: Tensor) -> Tensor:
    """Returns the tensor whose updates are this parameter's. Usually it is the parameter."""
    trained = TRAINED_AS.get(parameter)
    return parameter if trained is None else trained


def parameters_of(module: nn.Module) -> list[Tensor]:
    """Returns the module's parameters, each as it is trained."""
    return [as_trained(parameter) for parameter in module.parameters()]
