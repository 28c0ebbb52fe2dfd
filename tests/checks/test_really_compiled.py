"""Compared steps run compiled on a real GPU. Here the CPU and its Inductor stand in for one."""

import shutil

import pytest
from checking import assert_quiet, by_check, examine, write_model

import ampcheck

pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs a C++ compiler")
CHECKS = ["runs", "parity", "gradients"]
NETWORK = """
    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.last = nn.Linear(16, 32), nn.Linear(32, 4)

        def forward(self, x):
            return self.last(F.dropout((self.first(x) + 2000) - 2000, 0.5))

    make_model = lambda: torch.compile(Network(), fullgraph=True, backend={backend})
"""
BACKENDS = """
    def overflowing(graph, inputs):
        return lambda *args: [output * float("inf") for output in graph(*args)]

    def drawing(graph, inputs):
        return lambda *args: (torch.rand(3), graph(*args))[1]

    def broken(graph, inputs):
        raise RuntimeError("no compiler")
"""


@pytest.fixture(autouse=True)
def _cpu_compiles(monkeypatch):
    for user in ("numerics.comparison", "drivers.script.executor"):
        monkeypatch.setattr(f"ampcheck.{user}.can_compile", lambda profile: profile.real)


def examined(tmp_path, backend, checks=CHECKS):
    path = write_model(tmp_path, BACKENDS + NETWORK.format(backend=backend))
    return examine(path, "bf16", "cpu", checks, steps=4)


@pytest.mark.slow
def test_a_model_that_is_healthy_only_when_fused_passes_as_measured(tmp_path):
    results = examined(tmp_path, "'inductor'")
    assert_quiet(results)
    assert {result.evidence for result in results.values()} == {"measured"}
    assert {finding.code for finding in results["runs"].findings} <= {"not-checked"}


def test_a_fault_that_only_the_compiled_code_has_fails(tmp_path):
    result = examined(tmp_path, "overflowing", ["runs"])["runs"]
    assert (result.outcome, result.evidence) == ("failed", "measured")


@pytest.mark.parametrize("backend", ["drawing", "broken"])
def test_steps_that_cannot_be_compared_compiled_are_simulated_and_say_so(tmp_path, backend):
    results = examined(tmp_path, backend)
    assert_quiet(results)
    assert {result.evidence for result in results.values()} == {"simulated"}
    assert "ran-eagerly" in [finding.code for finding in results["runs"].findings]


def test_the_mode_holds_inside_a_compiled_step_that_opens_its_own_region(tmp_path):
    step = """
        make_model = lambda: nn.Linear(16, 4)

        @torch.compile(backend="aot_eager")
        def train_step(model, batch, optimizer, scaler):
            with torch.autocast("cpu", torch.float16):
                scores = model(batch[0]) * 1e6  # Beyond float16, and within bfloat16.
                loss = F.cross_entropy(scores.float() / 1e6, batch[1])
            return finish(loss, optimizer, scaler)
    """
    results = examine(write_model(tmp_path, step), "bf16", "cpu", CHECKS, steps=4)
    assert_quiet(results)
    assert {result.evidence for result in results.values()} == {"measured"}


@pytest.mark.slow
def test_a_script_is_compared_and_timed_compiled(tmp_path):
    (log := tmp_path / "logs").mkdir()
    script = f"""
        def noting(graph, inputs):
            open({str(log)!r} + f"/{{len(graph.graph.nodes)}}-{{os.getpid()}}", "w").close()
            return graph

        import os
        model = torch.compile(make_model(), fullgraph=True, backend=noting)
        optimizer = torch.optim.AdamW(model.parameters())
        for batch in make_data() * 4:
            with torch.autocast("cpu"):
                loss = compute_loss(model, batch)
            finish(loss, optimizer, torch.amp.GradScaler(enabled=False))
    """
    path, counts = write_model(tmp_path, script), []
    for check in "parity", "speed":
        report = ampcheck.check(
            script=path.as_posix(), profiles="cpu", checks=[check], steps=4, writable=[str(log)]
        )
        result = by_check(report)[check]
        assert (report.passed, result.evidence) == (True, "measured"), report
        counts.append(len(list(log.iterdir())))
    assert 0 < counts[0] < counts[1]
