"""Every stand-in for a function of `torch.cuda` can be called as torch's own can.

`nox -s stub` also runs this on torch's CUDA build, where each result is compared with the real one.
"""

import inspect

import pytest
import torch
from torch.nn.parallel import comm

from ampcheck import virtual_gpu

MODULES = [
    torch.cuda,
    torch.cuda.memory,
    torch.cuda.random,
    torch.cuda.nvtx,
    torch.accelerator,
    torch.backends.cuda,
    torch.backends.cudnn,
]
ARGUMENTS = {
    "device": lambda: 0,
    "device_index": lambda: 0,
    "peer_device": lambda: 0,
    "stream": lambda: torch.cuda.Stream(),
    "event": lambda: torch.cuda.Event(),
    "end_event": lambda: recorded_event(),
    "new_state": lambda: torch.cuda.get_rng_state(),
    "tensor": lambda: torch.ones(2, device="cuda"),
    "seed": lambda: 1,
    "fraction": lambda: 1.0,
    "debug_mode": lambda: 0,
    "msg": lambda: "a range",
    "range_id": lambda: 0,
}


def recorded_event():
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


def replaced_functions():
    def public(module):
        return {name: getattr(module, name) for name in dir(module) if not name.startswith("_")}

    before = [public(module) for module in MODULES]
    with virtual_gpu("t4"):
        after = [public(module) for module in MODULES]
    for module, originals, stand_ins in zip(MODULES, before, after, strict=True):
        for name, stand_in in stand_ins.items():
            if inspect.isfunction(stand_in) and stand_in is not originals.get(name):
                yield pytest.param(module, name, id=f"{module.__name__}.{name}")


def results_of_every_form(function, signature):
    """Calls it with only what it needs, with every argument by position, and by keyword."""
    parameters = [p for p in signature.parameters.values() if p.name != "self"]

    def value(parameter):
        return ARGUMENTS.get(parameter.name, lambda: parameter.default)()

    by_position = [p for p in parameters if p.kind == p.POSITIONAL_ONLY]
    by_keyword = {p.name: value(p) for p in parameters if p not in by_position}
    return [
        function(*(value(p) for p in parameters if p.default is p.empty)),
        function(*(value(p) for p in parameters if p.kind != p.KEYWORD_ONLY)),
        function(*map(value, by_position), **by_keyword),
    ]


def kinds(results):
    plain = bool, int, float, str, tuple, list, dict, torch.Tensor, torch.device, type(None)
    return [next((kind for kind in plain if isinstance(each, kind)), object) for each in results]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("module", "name"), list(replaced_functions()))
def test_a_function_takes_torchs_arguments_and_no_others(module, name):
    signature = inspect.signature(getattr(module, name))
    with virtual_gpu("t4"):
        virtual = results_of_every_form(getattr(module, name), signature)
        with pytest.raises(TypeError):
            getattr(module, name)(no_such_argument=1)
    # Nsight gives nvtx its ids, and a real capture needs a real function.
    is_comparable = module is not torch.cuda.nvtx and name != "make_graphed_callables"
    if torch.cuda.is_available() and is_comparable:
        assert kinds(virtual) == kinds(results_of_every_form(getattr(module, name), signature))


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        *(("Stream", name) for name in ("query", "synchronize", "record_event")),
        *(("Stream", name) for name in ("wait_event", "wait_stream")),
        *(("Event", name) for name in ("query", "synchronize", "record", "wait", "elapsed_time")),
    ],
)
def test_a_stream_or_an_event_takes_torchs_arguments(kind, name):
    signature = inspect.signature(getattr(getattr(torch.cuda, kind), name))
    with virtual_gpu("t4"):
        made = torch.cuda.Stream(device=0, priority=-1) if kind == "Stream" else recorded_event()
        assert len(set(kinds(results_of_every_form(getattr(made, name), signature)))) == 1


def test_tensors_move_by_keyword():
    with virtual_gpu("t4", count=2):
        on_second = torch.ones(4).cuda(device=1, non_blocking=True)
        assert torch.get_device(input=torch.ones(2).to(tensor=on_second)) == 1
        assert torch.cuda.FloatTensor(size=(3,)).is_cuda
        assert torch.ones(2).pin_memory().is_pinned(device=None)
        halves = [torch.empty(2, device=index) for index in (0, 1)]
        comm.scatter(tensor=torch.arange(4.0), out=halves)
        assert comm.gather(tensors=halves, out=on_second).tolist() == [0, 1, 2, 3]
        [total] = comm.reduce_add_coalesced(inputs=[[half] for half in halves], buffer_size=8)
        assert (total.tolist(), total.device.index) == ([2, 4], 0)
        assert torch.cuda.current_stream() == torch.cuda.default_stream(device=0)
