import pytest
from scripting import Project


@pytest.fixture(scope="session")
def shared_project(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("project"), tmp_path_factory.mktemp("s"))
    yield project
    project.close()


@pytest.fixture
def project(shared_project, monkeypatch):
    return shared_project.enter(monkeypatch)
