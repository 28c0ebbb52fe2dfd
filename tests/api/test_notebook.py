"""`ampcheck.check` in a real Jupyter kernel."""

import nbformat
from nbclient import NotebookClient

CELLS = [
    """\
import torch, ampcheck, ampcheck.report.progress
ampcheck.report.progress.TERMINAL_DELAY = 0

class Encoder(torch.nn.Linear):
    def forward(self, x):
        return (super().forward(x) * 1e6).float()

case = ampcheck.Case(
    name="<b>mine</b>",
    make_model=lambda: Encoder(8, 8),
    make_data=lambda: torch.randn(4, 16, 8),
    compute_loss=lambda model, batch: model(batch).square().mean(),
)""",
    'ampcheck.check(case, profiles="t4", modes="fp16", steps=3, checks="runs")',
]


def test_a_case_from_a_cell_shows_progress_and_renders_with_its_line(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, CELLS)))
    NotebookClient(notebook, timeout=300).execute(cwd=str(tmp_path))
    *streams, shown = notebook.cells[-1].outputs
    progress = "".join(stream.text for stream in streams)
    assert "\rampcheck: runs[t4-fp16]: fp16, step 1 of 3" in progress and "\x1b" not in progress
    page = shown.data["text/html"]
    assert "forward-overflow" in page and "return (super().forward(x) * 1e6).float()" in page
    assert "<b>mine</b>" not in page and "<html" not in page
    assert "float16 ends at 65,504" in shown.data["text/plain"]
