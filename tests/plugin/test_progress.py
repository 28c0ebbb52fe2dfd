import pytest

from ampcheck.report import progress


@pytest.fixture
def shown(tmp_path, monkeypatch):
    """What is written when a check reports at these seconds after its start."""

    def run(in_place, *seconds):
        now = 0.0
        monkeypatch.setattr(progress, "monotonic", lambda: now)
        with open(tmp_path / "output", "w") as file:
            display = progress.Progress(file.write, progress.TERMINAL if in_place else None)
            with display.of("model.py::runs[t4-fp16]"):
                for now in seconds:
                    display.show(f"second {now}")
        return (tmp_path / "output").read_text()

    return run


def test_a_quick_check_shows_nothing(shown):
    assert shown(True, 0.5) == shown(False, 0.5, 19) == ""


def test_a_log_gets_a_line_now_and_then(shown):
    assert shown(False, 1, 21, 30, 42).splitlines() == [
        "",
        "ampcheck: model.py::runs[t4-fp16]: second 21",
        "ampcheck: model.py::runs[t4-fp16]: second 42",
    ]


def test_a_terminal_gets_a_status_that_is_erased_afterwards(shown):
    text = shown(True, 2, 3)
    assert "runs[t4-fp16]: second 3" in text
    assert "\n" not in text
    assert text.endswith("\x1b[K")


def test_it_says_how_many_tests_follow(monkeypatch):
    monkeypatch.setattr(progress, "LOG_INTERVAL", 0.0)
    lines = []
    display = progress.Progress(lines.append, None)
    with display.of("model.py::runs[t4-fp16]", left=7):
        display.show("step 2 of 30")
    assert lines[0].endswith("step 2 of 30; checks still to run: 7\n")
