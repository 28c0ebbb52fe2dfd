"""Puts each forward pass of a running job on a tape.

A tape starts when a module with weights is called, and ends at `backward`.
Inside a module nothing is watched. Between the modules and `backward`, where the loss usually
lies, a function mode notes each call of torch's.
"""

import inspect
import math
import sys
import threading
import weakref
from collections.abc import Callable
from dataclasses import replace
from functools import wraps
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp import GradScaler

from ampcheck.drivers.script.model import unwrapped
from ampcheck.hooks import private
from ampcheck.hooks.ops import in_backward, is_capturing, outputs_of
from ampcheck.hooks.patching import Patches
from ampcheck.hooks.sites import user_site
from ampcheck.recorder.blocks import BlockWatch
from ampcheck.recorder.models import Models, has_weights, is_parallel_wrapper, is_redirected
from ampcheck.recorder.modes import SwitchedMode
from ampcheck.recorder.tape import SETTER, Call, Context, Pass, RandomState, Tape, name_of_callee
from ampcheck.recorder.values import tensors_by_path

MOST_HELD_BYTES = 512 * 2**20
"""The limit on the batches that are kept alive until a step's update."""
_MOST_CALLS = 5000
_TESTS = {"isfinite", "isnan", "isinf"}
_READS = {"item", "__float__"}
_BACKWARD_INSIDE = "it calls backward inside a module or a compiled function"


class Listener:
    """What a `Taper` tells its owner."""

    def before_model(self, module: nn.Module) -> SwitchedMode | None:
        """A module with weights is about to be called. It may return a mode to run it under."""
        return None

    def before_use(self, tensor: Tensor, use: str) -> None:
        """A call is about to read a tensor that is not yet on the tape, as in `Tape.first_use`."""

    def tapes(self) -> list[Tape]:
        """Returns the tapes that have ended, and that the owner still holds."""
        return []

    def on_capture(self) -> None:
        """A backward pass is being captured in a CUDA graph, whose replays nobody will see."""

    def before_backward(self, ended: Pass) -> None:
        """A pass has reached `backward`."""

    def after_test(self, tested: Pass) -> None:
        """The job has tested whether a loss is finite, or has read one that is not."""

    def after_error(self, error: Exception) -> None:
        """The taper's own code, or one of these methods, has raised."""
        raise error


def add_hooks(
    patches: Patches,
    owner: Any,
    name: str,
    before: Callable[..., None],
    after: Callable[[], None] | None = None,
    also_after_errors: bool = False,
    breaks_graphs: bool = True,
) -> None:
    """Calls `before` with the arguments of each call of a function. No hook is ever compiled.

    Without `breaks_graphs`, compiled code goes without the hooks, and stays in one graph.
    """
    original, before = getattr(owner, name), torch.compiler.disable(before)
    after = after and torch.compiler.disable(after)

    @wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if not breaks_graphs and torch.compiler.is_compiling():
            return original(*args, **kwargs)
        before(*args, **kwargs)
        if after is not None and also_after_errors:
            try:
                return original(*args, **kwargs)
            finally:
                after()
        result = original(*args, **kwargs)
        if after is not None:
            after()
        return result

    private.never_compile_frames_of(wrapper)
    patches.set(owner, name, wrapper)


class Taper(SwitchedMode):
    """Tapes the forward passes of the thread that made it. No call's result is changed."""

    def __init__(self, listener: Listener) -> None:
        super().__init__()
        self.models = Models()
        self.tape: Tape | None = None
        """The pass that is under way."""
        self.is_paused = False
        self._listener = listener
        self._thread = threading.get_ident()
        self._ended = Tape()
        self._is_inside = self._is_evaluating = False
        self._inner_mode: SwitchedMode | None = None
        self._compiled_frame: FrameType | None = None
        self._compiled_call: Call | None = None
        self._holds_ddp = weakref.WeakKeyDictionary[nn.Module, bool]()
        self._is_part = weakref.WeakKeyDictionary[nn.Module, bool]()
        self.blocks: dict[int, tuple[str, str]] = {}
        """The blocks of the models that are too large to save: their keys and names, by id."""
        self.block_watch = BlockWatch(MOST_HELD_BYTES)
        self.next_loss: Tensor | None = None
        """The loss of the coming backward pass, if a library is about to scale it by itself."""
        self._scaler: GradScaler | None = None

    def install(self, patches: Patches) -> None:
        known_to_dynamo = private.module_call_known_to_dynamo()
        original = getattr(*private.MODULE_CALL)

        @wraps(original)
        def call_module(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            # While it traces, Dynamo stops at the first test. While compiled code runs, it would
            # try to compile any Python function that is called here, so the others are inline.
            if (
                torch.compiler.is_compiling()
                or self._compiled_frame
                or self.is_paused
                or (self._is_inside and not self.blocks)
                or threading.get_ident() != self._thread
                or private.current_graph_task() != -1
            ):
                return original(module, *args, **kwargs)
            if self._is_inside:
                return self._call_inner_module(original, module, args, kwargs)
            return self._call_module(original, module, args, kwargs)

        private.never_compile_frames_of(call_module)
        patches.set(*private.MODULE_CALL, call_module)
        patches.set(*known_to_dynamo, call_module)
        patches.wrap(*private.compiler_switches()[1], self._switch_compiler)
        # A mode cannot remove itself while it handles a call, so it is removed just before.
        add_hooks(patches, Tensor, "backward", lambda *_, **__: self.switch_off())
        add_hooks(patches, *private.RUN_BACKWARD, self._before_backward)
        add_hooks(patches, GradScaler, "scale", self._before_scaling, breaks_graphs=False)
        add_hooks(patches, torch.utils, "swap_tensors", self._before_swap, breaks_graphs=False)
        patches.callback(self.stop)

    def stop(self) -> None:
        self.is_paused = True
        self.drop_tape()

    def drop_tape(self) -> None:
        self.tape, self._ended = None, Tape()
        self.switch_off()

    def _is_listening(self) -> bool:
        return not self.is_paused and threading.get_ident() == self._thread and not in_backward()

    def _safely(self, function: Callable[..., Any], *args: Any) -> Any:
        try:
            return function(*args)
        except Exception as error:
            self._listener.after_error(error)
            return None

    # Modules

    def _call_module(self, original: Any, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if self._safely(self._only_passes_on, module):
            return original(module, *args, **kwargs)
        self.switch_off()
        self._is_inside = True
        try:
            call = self._safely(self._begin_module, module, args, kwargs)
            if self._inner_mode:
                self._inner_mode.switch_on()
            result = original(module, *args, **kwargs)
        finally:
            if self._inner_mode:
                self._inner_mode.switch_off()
            self._is_inside, self._inner_mode = False, None
        self._safely(self._end, call, result)
        return result

    def _call_inner_module(self, original: Any, module: nn.Module, args: Any, kwargs: Any) -> Any:
        block = self.blocks.get(id(module)) if self.tape and not _is_traced() else None
        begun = block and self._safely(self.block_watch.begin, module, args, kwargs)
        result = original(module, *args, **kwargs)
        if block and begun:
            self._safely(self.block_watch.end, *block, begun, result)
        return result

    def _only_passes_on(self, module: nn.Module) -> bool:
        """Whether the calls inside the module are taped in its place.

        That is so for DDP, which is no part of the model, and for a loss, which has no weights.
        A model's own module is taped as a whole even without weights, so that a fix can name it.
        """
        if private.inside_compiled(module) is not None:
            return False
        if module not in self._holds_ddp:
            self._holds_ddp[module] = any(map(is_parallel_wrapper, module.modules()))
        if self._holds_ddp[module] or is_redirected(module):
            return True
        return not (has_weights(module) or self._is_weightless_part(module))

    def _is_weightless_part(self, module: nn.Module) -> bool:
        if self.tape is None:
            return False
        if module not in self._is_part:
            self._is_part[module] = self.models.is_part(module)
        return self._is_part[module]

    def _begin_module(self, module: nn.Module, args: Any, kwargs: Any) -> Call | None:
        module = unwrapped(module)
        if not has_weights(module) and self._is_weightless_part(module):
            self.models.key_of(module)
            call = self._begin(weakref.ref(module), args, kwargs)
            return call and replace(call, is_weightless=True)
        if not has_weights(module):  # It is compiled, so the calls inside it cannot be taped.
            return self._begin(module, args, kwargs) if self.tape else None
        self._note_evaluation(module)
        if not self._open_tape():
            return None
        key = self.models.key_of(module)
        if torch.is_grad_enabled():
            self.models.main = self.models.main or key
        self._inner_mode = self._listener.before_model(module)
        if self.tape and any(map(is_redirected, module.children())):
            self.tape.give_up("Lightning runs all of training_step inside FSDP's forward pass")
        return self._begin(weakref.ref(module), args, kwargs)

    def _note_evaluation(self, module: nn.Module) -> None:
        """A step may begin with frozen models, such as a text encoder, without gradients.

        A second call of one with none in between shows an evaluation, which is not taped.
        """
        if self.tape and not torch.is_grad_enabled():
            calls = [call for call in self.tape.calls if call.is_of_a_model]
            has_gradients = any(call.context.has_gradients for call in calls)
            if not has_gradients and any(call.callee() is module for call in calls):
                self._is_evaluating = True
                self.drop_tape()

    def _open_tape(self) -> bool:
        """Starts a tape where a training pass may be beginning. Returns whether one is open."""
        is_evaluation = self._is_evaluating or torch.is_inference_mode_enabled()
        if (
            self.tape is None
            and (torch.is_grad_enabled() or not is_evaluation)
            and not _is_traced()
        ):
            self.tape, self._ended = Tape(), Tape()
        return self.tape is not None

    def _begin(self, callee: Any, args: Any, kwargs: Any, draws: bool = True) -> Call | None:
        if self.tape is None or self.tape.obstacle or _is_traced():
            return None
        self._announce(callee, (args, kwargs))
        inputs, reads = self.tape.describe((args, kwargs))
        return Call(
            callee=callee,
            inputs=inputs,
            reads=reads,
            site=user_site(),
            context=Context.now(),
            random=RandomState() if draws else None,
            is_compiled=draws and not isinstance(callee, weakref.ref),
        )

    def _announce(self, callee: Any, inputs: Any) -> None:
        if self.tape is not None and type(self._listener).before_use is not Listener.before_use:
            tensors = {id(each): each for each in tensors_by_path(inputs).values()}
            for position, tensor in enumerate(tensors.values()):
                if self.tape.slot_of(tensor) is None:
                    self._listener.before_use(tensor, f"{name_of_callee(callee)} {position}")

    def _end(self, call: Call | None, result: Any) -> None:
        tape = self.tape
        if call is None or tape is None or tape.obstacle:
            return
        tape.add(call, result)
        if len(tape.calls) > _MOST_CALLS or (tape.held_bytes > MOST_HELD_BYTES and tape.calls[1:]):
            # Such as an evaluation with gradients enabled, which never comes to a backward pass.
            self.drop_tape()
        elif call.random is not None:
            self.switch_on()

    # Compiled code

    def _switch_compiler(self, original: Any, to: Any) -> Any:
        """Dynamo switches itself on and back from the frame that calls the compiled function."""
        caller = sys._getframe(2)
        if self._compiled_frame is None and callable(to) and self._is_listening():
            self._compiled_frame = caller
            self._safely(self._enter_compiled, caller)
        elif caller is self._compiled_frame:
            self._compiled_frame = None
            self._safely(self._leave_compiled, caller)
        return original(to)

    def _enter_compiled(self, frame: FrameType) -> None:
        """No mode may be on, or Dynamo would trace it into the graph."""
        self.switch_off()
        if self._inner_mode:
            self._inner_mode.switch_off()
        if not self._is_inside and (self.tape or torch.is_grad_enabled()) and self._open_tape():
            names = frame.f_locals
            method = inspect.unwrap(names["fn"], stop=inspect.ismethod)  # Dynamo may wrap it.
            module = getattr(method, "__self__", None)
            if isinstance(module, nn.Module) and method.__name__.endswith("call_impl"):
                # `module.compile()` compiles the module's call, and with it our patch of that.
                self._compiled_call = self._begin_module(module, names["args"], names["kwargs"])
                self._inner_mode = None
            else:
                self._compiled_call = self._begin(names["fn"], names["args"], names["kwargs"])
        if self.tape:
            self.tape.is_compiled = True

    def _leave_compiled(self, frame: FrameType) -> None:
        call, self._compiled_call = self._compiled_call, None
        if call is not None:
            self._end(call, frame.f_locals.get("result"))
        elif self._inner_mode:
            self._inner_mode.switch_on()

    # torch's functions between the modules

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.tape is None or self._is_inside or not self._is_listening():
            return func(*args, **kwargs)
        call = self._safely(self._begin, func, args, kwargs, False)
        result = func(*args, **kwargs)
        self._safely(self._end_function, call, args, result)
        return result

    def _end_function(self, call: Call | None, args: Any, result: Any) -> None:
        if call is None:
            return
        name = getattr(call.callee, "__name__", "")
        if name == SETTER:
            self._end(call, args[0])
        elif outputs_of(result):
            self._end(call, result)
        is_bad_read = name in _READS and isinstance(result, float) and not math.isfinite(result)
        if args and (name in _TESTS or is_bad_read):
            self._note_test(args[0])

    def _note_test(self, tensor: Tensor) -> None:
        """A guard may keep a NaN loss from backward."""
        if self.tape and tensor.grad_fn is not None and tensor.numel() == 1:
            self._listener.after_test(self._pass(self.tape, tensor))

    # Backward

    def _before_scaling(self, scaler: GradScaler, *args: Any, **kwargs: Any) -> None:
        self._scaler = scaler
        if self.tape is not None:
            self.tape.has_scaled = True

    def _before_swap(self, *tensors: Tensor) -> None:
        for tape in filter(None, (self.tape, self._ended, *self._listener.tapes())):
            for tensor in tensors:
                tape.forget(tensor)

    def _before_backward(self, roots: Any, *args: Any, **kwargs: Any) -> None:
        if not self._is_listening():
            return
        if kwargs.get("accumulate_grad"):
            loss, self.next_loss = self.next_loss, None
            self._safely(self._end_pass, roots[0] if loss is None else loss)
        elif self.tape is not None:
            self.tape.has_scaled_gradients |= self.tape.has_scaled

    def _end_pass(self, root: Any) -> None:
        self.switch_off()
        # A second backward pass through the same graph belongs to the tape that has just ended.
        tape = self._ended = self.tape or self._ended
        self.tape, self._is_evaluating = None, False
        if self._is_inside or self._compiled_frame:
            tape.give_up(_BACKWARD_INSIDE)
        elif not tape.calls and not tape.obstacle:
            tape.give_up("the recorder saw no call of a torch.nn.Module that led to the loss")
        if is_capturing():
            self._listener.on_capture()
        elif isinstance(root, Tensor):
            self._listener.before_backward(self._pass(tape, root))

    def _pass(self, tape: Tape, loss: Tensor) -> Pass:
        slot = tape.slot_of(loss)
        slot = None if slot in tape.given else slot
        scale = private.current_scale(self._scaler) if self._scaler else None
        scale_slot = None if scale is None else tape.slot_of(scale)
        # A new tensor, since the job or a CUDA graph may overwrite its own before the update.
        value = loss.detach().float().mean()
        return Pass(tape=tape, slot=slot, scale_slot=scale_slot, loss=value, site=user_site())


def _is_traced() -> bool:
    """Tensors are then placeholders or wrappers, which must not outlive the call."""
    return torch.jit.is_tracing() or private.is_in_functorch() or is_capturing()
