import pytest
from scripting import Project
from world import World, switch_the_kernel_off

from ampcheck.drivers.sandbox import kernel


@pytest.fixture(scope="session")
def projects(tmp_path_factory):
    """One for each state of the kernel, since a project's server keeps its sandbox."""
    made = {
        state: Project(tmp_path_factory.mktemp("project"), tmp_path_factory.mktemp("s"))
        for state in ("kernel", "python")
    }
    yield made
    for each in made.values():
        each.close()


@pytest.fixture(params=["kernel", "python"])
def enforcer(request, monkeypatch):
    if request.param == "python":
        switch_the_kernel_off(monkeypatch)
    elif not kernel.can_confine():
        pytest.skip("It needs Linux 5.19.")
    return request.param


@pytest.fixture
def project(projects, enforcer, monkeypatch):
    return projects[enforcer].enter(monkeypatch)


@pytest.fixture
def world(tmp_path):
    with World(tmp_path / "results") as made:
        yield made
