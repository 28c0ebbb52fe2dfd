"""The record of one forward pass: the calls that led to a loss, and the tensors they were given."""

import random
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor, nn

from ampcheck.hooks import private
from ampcheck.hooks.sites import Site
from ampcheck.recorder.values import Copier, Slot, tensors_by_path

SETTER = "__setitem__"
"""It returns nothing, and its result is taken to be the tensor that it wrote to."""
_TELLING = (bool, int, float, str, torch.dtype)
_POWERS = {"mul": 1, "rmul": 1, "imul": 1, "div": -1, "truediv": -1, "itruediv": -1}
_AUTOCAST_DEVICES = ("cpu", "cuda", "mps", "xpu")


class CannotRepeat(Exception):
    """A forward pass cannot be repeated. The message gives the reason, as a clause."""


@dataclass(frozen=True, slots=True)
class Context:
    """The switches under which a call ran."""

    has_gradients: bool
    autocast: dict[str, torch.dtype]
    """The dtype of each device type for which autocast was enabled."""

    @classmethod
    def now(cls) -> Self:
        enabled = filter(torch.is_autocast_enabled, _AUTOCAST_DEVICES)
        dtypes = {kind: torch.get_autocast_dtype(kind) for kind in enabled}
        return cls(torch.is_grad_enabled(), dtypes)

    @contextmanager
    def entered(self) -> Iterator[None]:
        present = Context.now().autocast
        with ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(self.has_gradients))
            for kind in present.keys() - self.autocast.keys():
                stack.enter_context(torch.autocast(kind, enabled=False))
            for kind, dtype in self.autocast.items():
                stack.enter_context(torch.autocast(kind, dtype))
            yield


class RandomState:
    """The state of torch's, Python's and NumPy's generators. Reading it waits for no device."""

    def __init__(self) -> None:
        generators = torch.default_generator, *torch.cuda.default_generators
        self._torch = [(generator, generator.get_state()) for generator in generators]
        self._python = random.getstate()
        numpy = sys.modules.get("numpy.random")
        self._numpy = numpy.get_state(legacy=False) if numpy else None

    @classmethod
    def from_torch(cls, states: dict[str, Tensor]) -> Self:
        """Returns the present state, but with the CPU generator's from `of_torch`."""
        state = cls()
        state._torch[0] = torch.default_generator, states["cpu"]
        return state

    def restore(self) -> None:
        for generator, state in self._torch:
            generator.set_state(state)
        random.setstate(self._python)
        if self._numpy is not None:
            sys.modules["numpy.random"].set_state(self._numpy)

    def of_torch(self) -> dict[str, Tensor]:
        return {str(generator.device): state for generator, state in self._torch}


@dataclass(slots=True, kw_only=True)
class Call:
    """One call of a module, of a compiled function or of one of torch's functions."""

    callee: Any
    """A module with weights is held by a weak reference, so that the job can still free it."""
    inputs: Any
    """`(args, kwargs)`, with a `Slot` in the place of each tensor."""
    reads: list[int]
    site: Site
    context: Context
    random: RandomState | None
    is_compiled: bool = False
    """Whether it is a function of the user's, which the job called through `torch.compile`."""
    is_weightless: bool = False
    """Whether it is a module with no weights, which one of its model's methods called."""
    outputs: dict[str, int] = field(default_factory=dict)
    """The slot of each tensor that it returned, by the tensor's path in the result."""
    changes: list[int] = field(default_factory=list)
    """The slots that it writes in place."""

    def function(self) -> Any:
        function = self.callee() if isinstance(self.callee, weakref.ref) else self.callee
        if function is None:
            raise CannotRepeat("the model no longer exists")
        return function

    @property
    def is_of_a_model(self) -> bool:
        return isinstance(self.callee, weakref.ref)

    @property
    def name(self) -> str:
        return name_of_callee(self.callee)

    @property
    def numbers(self) -> list[float]:
        """The Python numbers that it was given."""
        args, kwargs = self.inputs
        return [each for each in (*args, *kwargs.values()) if type(each) in (int, float)]


def name_of_callee(callee: Any) -> str:
    """Returns the name of a function, or of a model's class."""
    if isinstance(callee, weakref.ref | nn.Module):
        module = callee() if isinstance(callee, weakref.ref) else callee
        return type(module).__name__.removeprefix("FSDP")
    name = getattr(callee, "__name__", "")
    return (
        callee.__self__.__name__
        if name == "__get__" and hasattr(callee.__self__, "__name__")
        else name
    )


class Tape:
    """The outermost calls of a forward pass, in order.

    For `F.mse_loss(model(x).float(), y)` it holds three calls and the tensors `x` and `y`. It keeps
    nothing that the calls computed, and it knows nothing of the ops inside `model`.
    """

    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.given: dict[int, Tensor] = {}
        """The tensors that no call on the tape made, such as the batch, by slot."""
        self.held_bytes = 0
        self.is_compiled = False
        self.has_scaled = self.has_scaled_gradients = False
        """Whether a loss was scaled, and then differentiated, as for a gradient penalty."""
        self.obstacle: str | None = None
        """Why the pass cannot be repeated, if it cannot."""
        self._slots: dict[int, tuple[weakref.ref[Tensor], int]] = {}
        self._count = 0

    def slot_of(self, tensor: Tensor) -> int | None:
        reference, number = self._slots.get(id(tensor), (None, None))
        return number if reference is not None and reference() is tensor else None

    def forget(self, tensor: Tensor) -> None:
        """Drops the weak reference to a tensor, which would keep `swap_tensors` from working."""
        self._slots.pop(id(tensor), None)

    def first_use(self, slot: int) -> str:
        """Says which argument of which call first read this slot, as in "cross_entropy 1"."""
        call = next((each for each in self.calls if slot in each.reads), None)
        return f"{call.name} {call.reads.index(slot)}" if call else ""

    def _new_slot(self, tensor: Tensor) -> int:
        self._count += 1
        self._slots[id(tensor)] = weakref.ref(tensor), self._count
        return self._count

    def describe(self, inputs: Any) -> tuple[Any, list[int]]:
        """The inputs with slots in place of tensors, and those slots' numbers."""
        reads = []

        def to_slot(tensor: Tensor) -> Slot:
            if (number := self.slot_of(tensor)) is None:
                number = self._new_slot(tensor)
                self._hold(number, tensor)
            reads.append(number)
            return Slot(number)

        return Copier(to_slot).copy(inputs), reads

    def _hold(self, number: int, tensor: Tensor) -> None:
        # A tensor with a history would keep the activations of an earlier pass alive.
        self.given[number] = tensor if tensor.is_leaf else tensor.detach().requires_grad_()
        if not isinstance(tensor, nn.Parameter):
            self.held_bytes += tensor.numel() * tensor.element_size()

    def add(self, call: Call, result: Any) -> None:
        for path, tensor in tensors_by_path(result).items():
            if (number := self.slot_of(tensor)) is None:
                number = self._new_slot(tensor)
            else:
                base = private.base_of(tensor)
                if base is not None and (of_base := self.slot_of(base)) is not None:
                    call.changes.append(of_base)
            call.outputs[path] = number
        self.calls.append(call)

    def give_up(self, obstacle: str) -> None:
        """Lets go of the tensors, and notes why."""
        self.obstacle, self.held_bytes = obstacle, 0
        self.calls, self.given = [], {}

    def leading_to(self, slot: int | None) -> list[Call]:
        """The calls on which this tensor depends, which leaves out metrics and logging.

        Where the tensor is not on the tape, any call may have led to it.
        """
        if slot is None:
            return self.calls
        needed, calls = {slot}, []
        for call in reversed(self.calls):
            if not needed.isdisjoint([*call.outputs.values(), *call.changes]):
                needed.update(call.reads)
                calls.append(call)
        return calls[::-1]

    def play(
        self,
        slot: int | None,
        stand_in: Callable[[Tensor], Tensor],
        copier_of: Callable[[Callable[[Slot], Tensor]], Copier],
        make_call: Callable[[Call, Any, Any], Any],
        replaced: dict[int, Tensor],
    ) -> list[Tensor]:
        """Computes this slot's tensor again, or with no slot the results of the last call.

        `copier_of` makes the copier for a call's inputs, from the function that fills its slots.
        `replaced` holds other values for some slots, whether they were given or computed.
        """
        if self.obstacle:
            raise CannotRepeat(self.obstacle)
        values: dict[int, Tensor] = {}
        results: dict[str, Tensor] = {}

        def value_of(each: Slot) -> Tensor:
            if each.number in replaced:
                return replaced[each.number]
            if each.number not in values and each.number not in self.given:
                raise CannotRepeat("the model no longer returns what the job's loss was made from")
            if each.number not in values:
                values[each.number] = stand_in(self.given[each.number])
            return values[each.number]

        for call in self.leading_to(slot):
            args, kwargs = copier_of(value_of).copy(call.inputs)
            if call.random is not None:
                call.random.restore()
            result = make_call(call, args, kwargs)
            results = tensors_by_path(args[0] if call.name == SETTER else result)
            values.update({n: results[path] for path, n in call.outputs.items() if path in results})
        if slot is not None and slot not in values:
            raise CannotRepeat("the model no longer returns the job's loss")
        return list(results.values()) if slot is None else [values[slot]]


@dataclass(frozen=True, kw_only=True)
class Pass:
    """A forward pass that has ended in a loss. With accumulation, a step has several."""

    tape: Tape
    slot: int | None
    """Where the loss is on the tape, if it is."""
    loss: Tensor
    """Multiplied by the loss scale, if there is one."""
    site: Site
    """The call of `backward`, or the test that kept the loss from it."""
    scale_slot: int | None = None
    """Where the loss scale is on the tape, if it is."""

    @property
    def models(self) -> tuple[str, ...]:
        """The classes of the models that it called, which tell the passes of a GAN apart."""
        calls = (call for call in self.tape.calls if not call.is_weightless)
        return tuple(call.name for call in calls if call.is_of_a_model or call.is_compiled)

    def outline(self) -> list[str]:
        """Describes each call that led to the loss, by all that does not depend on its tensors."""
        outline = []
        for call in self.tape.leading_to(self.slot):
            args, kwargs = call.inputs
            constants = [v for v in (*args, *kwargs.values()) if type(v) in _TELLING]
            outline.append(f"{call.name} {constants} {list(call.context.autocast.values())}")
        return outline

    def count_ops(self) -> Counter[str]:
        """Counts the calls that led to the loss by their names, and the numbers that they got."""
        calls = self.tape.leading_to(self.slot)
        return Counter(str(each) for call in calls for each in (call.name, *call.numbers))

    def factors(self) -> list[tuple[Tensor | float, int]]:
        """Returns the numbers by which the loss was last multiplied or divided, as a scale is.

        Each has the power 1 or -1. A `GradScaler`'s scale is left out.
        """
        found: list[tuple[Tensor | float, int]] = []
        slot, given = self.slot, self.tape.given
        for call in reversed(self.tape.calls):
            if slot not in call.outputs.values():
                continue
            power, (args, _) = _POWERS.get(call.name.strip("_")), call.inputs
            if power is None or len(args) != 2:
                break
            loss, factor = args
            if power == 1 and not (isinstance(loss, Slot) and loss.number not in given):
                loss, factor = factor, loss
            if type(factor) in (int, float):
                found.append((factor, power))
            elif not (isinstance(factor, Slot) and _is_a_number(given.get(factor.number))):
                break
            elif factor.number != self.scale_slot:
                found.append((given[factor.number], power))
            slot = loss.number if isinstance(loss, Slot) else None
        return found

    def batch(self) -> dict[int, Tensor]:
        """The tensors from outside on which the loss depends, by slot, without any weights."""
        read = {number for call in self.tape.leading_to(self.slot) for number in call.reads}
        return {
            number: tensor
            for number, tensor in self.tape.given.items()
            if number in read and not isinstance(tensor, nn.Parameter)
        }


def _is_a_number(tensor: Tensor | None) -> bool:
    if tensor is None or type(tensor) is not Tensor:
        return False
    return tensor.numel() == 1 and tensor.is_floating_point() and not tensor.requires_grad
