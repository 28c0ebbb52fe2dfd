"""Runs some calls under the checks' inspectors, and puts what they find into words."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, cast

import torch
from torch import Tensor, nn

from ampcheck.diagnosis.wording import explain_blame, explain_origin
from ampcheck.hardware.modes import MODES, Mode
from ampcheck.hardware.profile import Profile
from ampcheck.hooks import private
from ampcheck.hooks.ops import HALF, Op, dtype_name, outputs_of
from ampcheck.hooks.patching import Patches, unobserved
from ampcheck.hooks.sites import Site, call_user, user_site
from ampcheck.numerics.shadows.blame import MASKED
from ampcheck.numerics.shadows.origins import Origin, Origins
from ampcheck.numerics.shadows.shadow import Shadows
from ampcheck.run.plan import Plan
from ampcheck.run.record import Run
from ampcheck.run.watch.state import RunState
from ampcheck.run.weights import local
from ampcheck.verdict import Finding


def stored_values(tensor: Tensor) -> Tensor:
    """The values that this process holds: a DTensor's shard, or a sparse tensor's entries."""
    return private.sparse_values(tensor) if tensor.is_sparse else local(tensor)


def is_finite(tensor: Tensor) -> bool:
    with unobserved():
        return bool(stored_values(tensor).isfinite().all())


@dataclass
class _State(RunState):
    outer: Site = field(default_factory=Site)
    """The call that is being repeated. Its caller is no longer on the stack."""

    def site(self) -> Site:
        site = user_site(self.module_names)
        if site.module is None:
            site = replace(site, module=self.outer.module)
        if site.file is not None:
            return site
        library = site if site.library_file else self.outer
        return replace(library, file=self.outer.file, line=self.outer.line, module=site.module)


class _Origins(Origins):
    def inspect(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = super().inspect(op, args, kwargs)
        halves = (each.dtype for each in outputs_of(result) if each.dtype in HALF)
        self.state.run.dtypes.update(map(dtype_name, halves))
        return result


class Look:
    """One inspected run of a few calls. It finds the op at which a value stopped being finite.

        with (look := Look(step)).watching():
            look.name(names, model)
            look.judge([look.call(model, site, (batch,), {})])
        look.origin

    Given a mode, it computes everything a second time in FP32 instead, as the checks do.
    """

    def __init__(self, step: int, shadowed_mode: Mode | None = None) -> None:
        kind = Shadows if shadowed_mode else _Origins
        plan = Plan(
            mode=shadowed_mode or MODES["fp16"],
            steps=1,
            is_watched=False,
            inspection=kind.from_step(0),
        )
        self.state = _State(Run(plan=plan), torch.device("cpu"), step=step, has_begun=True)
        self.state.module_names[id(self)] = ""  # `Origins` is idle until it knows some module.
        self.inspector = kind(self.state)
        self.has_failed = False
        """Whether a result or a gradient was not finite."""
        self.failed_in_forward = False
        self.origin: Origin | None = None
        self._has_half_weights = False

    @contextmanager
    def watching(self) -> Iterator[None]:
        with Patches() as patches:
            self.inspector.install(patches)
            yield

    def name(self, names: dict[int, str], model: nn.Module) -> None:
        """Makes a model's modules known by their names, which are given by the modules' ids."""
        self.state.module_names.update(names)
        for weight in model.parameters():
            self._has_half_weights |= weight.dtype in HALF
            if not self.state.tensors:
                self.state.name_of(weight)  # A run with no weights is told without its step.

    def call(self, function: Any, site: Site, args: Any, kwargs: Any) -> Any:
        self.state.outer = site
        return call_user(lambda: function(*args, **kwargs))

    def judge(self, results: list[Tensor]) -> None:
        """Notes whether these results of the forward pass are finite, and if not then why."""
        with unobserved():
            self.inspector.before_backward(results)
        for tensor in results:
            self._note(tensor)
        self.failed_in_forward = self.has_failed

    def differentiate(self, roots: list[Tensor], leaves: list[Tensor], start: float) -> None:
        """Runs a backward pass, and notes whether these leaves get finite gradients."""
        if not roots or not leaves:
            return
        hooks = [leaf.register_post_accumulate_grad_hook(self._after_gradient) for leaf in leaves]
        # Reentrant checkpointing refuses `inputs`, so it is passed only where it is needed.
        inputs = leaves if _leaves_behind(roots) - set(map(id, leaves)) else None
        try:
            gradients = [torch.full_like(each, start) for each in roots]
            call_user(lambda: torch.autograd.backward(roots, gradients, inputs=inputs))
        finally:
            for hook in hooks:
                hook.remove()

    def _after_gradient(self, leaf: Tensor) -> None:
        if leaf.grad is not None and not self.has_failed:
            self._note(leaf.grad)
            if self.has_failed or isinstance(self.inspector, Shadows):
                name = "gradient" if self.has_failed else f"gradient {id(leaf)}"
                # The inspector looks at all of these. The next pass needs the others again.
                others, self.state.tensors = self.state.tensors, {name: leaf}
                self.inspector.after_backward()
                self.state.tensors = others
        leaf.grad = None  # The job's own gradients are alive too, so there may be no room.

    def _note(self, tensor: Tensor) -> None:
        if self.origin is not None or is_finite(tensor):
            return
        origin = self.inspector.origin_of(tensor) if isinstance(self.inspector, Origins) else None
        with unobserved():
            is_a_mask = tensor.numel() > 1 and bool((stored_values(tensor) < math.inf).all())
        if origin is not None or not is_a_mask:
            self.has_failed, self.origin = True, origin

    @property
    def mode(self) -> Mode:
        """The precision mode that is closest to what the calls did."""
        dtypes = self.state.run.dtypes
        if not dtypes:
            return MODES["fp32"]
        name = "fp16" if "float16" in dtypes else "bf16"
        return MODES[f"{name}_true" if self._has_half_weights else name]

    def explain(self, profile: Profile, again: Callable[["Look"], None] | None = None) -> Finding:
        """The finding for `origin`. `again` makes the same calls under another look.

        An op that fails in FP32 too may have been given a zero that only 16 bits make. The shadows
        tell that from a fault that any precision has.
        """
        assert self.origin is not None
        origin, run = self.origin, self.state.run
        run.plan = replace(run.plan, mode=self.mode)
        is_an_overflow = origin.in_fp32 is not None and math.isfinite(origin.in_fp32)
        if again and run.dtypes and not is_an_overflow and not origin.was_given:
            shadowed = Look(origin.step, self.mode)
            again(shadowed)
            analysis = cast(Shadows, shadowed.inspector).result()
            blame = analysis.loss
            if origin.in_backward and analysis.errors.get("gradient", 0.0) >= MASKED:
                blame = analysis.gradients.get("gradient")
            if blame and analysis.first_not_finite:
                cause = explain_blame(profile, run, blame)
                message = f"At step {origin.step}, {cause.message} In FP32 the result is finite."
                return replace(cause, message=message)
        return explain_origin(profile, run, origin)


def _leaves_behind(roots: list[Tensor]) -> set[int]:
    """The ids of the tensors into which a backward pass from these roots would accumulate."""
    waiting, seen, leaves = [each.grad_fn for each in roots], set(), set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [each for each, _ in node.next_functions]
            if isinstance(leaf := getattr(node, "variable", None), Tensor):
                leaves.add(id(leaf))
    return leaves
