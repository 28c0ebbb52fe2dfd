"""Scripts on the detected card."""

import os
import textwrap

import pytest
from checking import by_check
from scripting import DATA, LOOP

import ampcheck

# It builds and loads a module in Triton's cache, as Triton does for every kernel.
COMPILED = """
    import uuid

    SOURCE = '''#include <Python.h>
    static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "empty", 0, -1, 0};
    PyMODINIT_FUNC PyInit_empty(void) { return PyModule_Create(&definition); }
    '''

    def backend(graph, inputs):
        from torch._inductor.runtime.cache_dir_utils import triton_cache_dir
        from triton.runtime.build import compile_module_from_src

        if sys.argv[1] == "inductor":
            os.environ["TRITON_CACHE_DIR"] = triton_cache_dir(0)
        elif sys.argv[1] == "project":
            os.environ["TRITON_CACHE_DIR"] = os.path.abspath("kernels")
        compile_module_from_src(f"{SOURCE}// {uuid.uuid4()}", "empty")
        return graph.forward

    model = torch.compile(model.eval(), backend=backend)
    train()
"""


@pytest.fixture
def check(tmp_path, monkeypatch):
    (project := tmp_path / "project").mkdir()
    monkeypatch.chdir(project)

    def run(text, *arguments, start=LOOP, **settings):
        (project / "train.py").write_text(start + textwrap.dedent(text))
        settings = {"profiles": "detected", "modes": "fp16", "steps": 4} | settings
        return by_check(ampcheck.check(script=" ".join(["train.py", *arguments]), **settings))

    return run


def outcomes(results):
    told = [(name, each.reason, each.findings) for name, each in results.items()]
    return {(each.outcome, each.evidence) for each in results.values()}, told


@pytest.mark.parametrize(
    "cache", ["inductor", *(pytest.param(c, marks=pytest.mark.slow) for c in ("home", "project"))]
)
def test_a_script_compiles_from_a_cold_cache(check, cache, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))
    found, told = outcomes(check(COMPILED, cache, checks="runs, memory"))
    assert found == {("passed", "measured")}, told
    assert os.listdir() == ["train.py"]
    assert any(tmp_path.rglob("empty*.so")) == (cache != "project")


def test_each_rank_starts_cuda_itself_and_so_gets_its_own_card(check):
    script = """
    from torch.distributed.device_mesh import init_device_mesh

    assert not torch.cuda.is_initialized()
    torch.distributed.init_process_group("gloo")  # The stub has no NCCL.
    init_device_mesh("cuda", (2,))
    assert torch.cuda.current_device() == torch.distributed.get_rank()
    assert torch.cuda.initial_seed() == 7
    model = nn.Linear(16, 4).cuda()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for inputs, labels in list(loader) * 4:
        with torch.autocast("cuda"):
            F.cross_entropy(model(inputs.cuda()), labels.cuda()).backward()
        optimizer.step()
        optimizer.zero_grad()
    """
    settings = {"world_size": 2, "modes": "bf16", "seed": 7, "checks": "runs, memory"}
    found, told = outcomes(check(script, start=DATA, **settings))
    assert found == {("passed", "measured")}, told


@pytest.mark.slow
def test_a_healthy_script_passes_and_a_fault_is_found_at_its_line(check):
    numeric = "runs, parity, gradients, scaler"
    found, told = outcomes(check("train()", checks=numeric))
    assert found == {("passed", "measured")}, told
    faulty = """
    model.register_forward_hook(lambda module, inputs, logits: logits * 1e6)
    train()
    """
    [cause, *_] = check(faulty, checks="runs")["runs"].findings
    assert (cause.code, cause.line) == ("forward-overflow", LOOP.count("\n") + 2)
