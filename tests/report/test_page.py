"""The HTML report, as headless Chromium lays it out."""

import html
import json
import os
import re
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

from ampcheck.recorder.folder import read_folder
from ampcheck.recorder.replay import Replayed
from ampcheck.recorder.timeline import render_timeline
from ampcheck.report.charts import BOTTOM, LEFT, RIGHT, TOP, loss_plot, range_chart, scale_plot
from ampcheck.report.page import render_page

HOSTILE = '</pre><script>alert(1)</script><img src=x>"\' onclick="x {{ 7*7 }}'
LOSSES = {"loss": [2.0, 1.5, None, 1.0], "reference_loss": [2, 1.5, 1.2, 1], "allowed": [0.1] * 4}
RANGES = {
    "ranges": [
        {"module": "stem", "op": "addmm", "smallest": 0.0, "largest": 1.0},
        {"module": HOSTILE, "op": "exp", "smallest": 1.0, "largest": None},
    ],
    "limits": {"smallest": 2.0**-16, "largest": 2.0**16},
}

# The report allows no script, so a page around it does the looking.
PROBE = """<iframe src="report.html" style="width: %dpx; height: 900px" onload="
  const page = this.contentDocument, all = selector => [...page.querySelectorAll(selector)];
  document.body.textContent = JSON.stringify({
    text: page.body.innerText,
    active: all('script, img, link, iframe, [onclick], [src]').length,
    drawn: all('.loss .band, svg .line, svg .mark, .ranges .bar, .speed .bar, .memory .bar')
      .map(shape => shape.getBoundingClientRect().width + shape.getBoundingClientRect().height),
    figures: all('figure').map(figure => figure.classList[1]),
    background: getComputedStyle(page.elementFromPoint(1, 1)).backgroundColor,
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
  })"></iframe>"""


@pytest.fixture
def look(tmp_path, result, finding):
    """Shows `report.html`, which begins as a report with every chart, and tells what it saw."""
    names = ("chromium", "chromium-browser", "google-chrome")
    browser = next(filter(None, map(shutil.which, names)), None)
    if browser is None:
        stop = pytest.fail if os.environ.get("AMPCHECK_TESTS_NEED_BROWSER") else pytest.skip
        stop("Chromium is not on PATH.")
    results = [
        result("runs", "t4", finding(message=HOSTILE, fix=HOSTILE), reason=HOSTILE, series=RANGES),
        *(result("parity", profile, series=LOSSES) for profile in ("t4", "a100")),
        result("scaler", series={"scale": [8.0, 4.0, 4.0], "skipped": [0]}),
        result("memory", evidence="estimated", metrics={"peak_mib": 50, "baseline_peak_mib": 80}),
        result("speed", evidence="estimated", metrics={"speedup": 2.4, "step_ms": None}),
    ]
    (tmp_path / "report.html").write_text(render_page(results, tmp_path, [HOSTILE]), "utf-8")

    def run(width, *flags):
        (tmp_path / "probe.html").write_text(PROBE % width)
        command = [browser, "--headless", "--disable-gpu", "--disable-quic", "--no-first-run"]
        command += ["--disable-background-networking", "--disable-component-update"]
        command += ["--disable-sync", f"--user-data-dir={tmp_path / 'browser'}", *flags]
        command += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
        command += [
            "--allow-file-access-from-files",
            "--dump-dom",
            (tmp_path / "probe.html").as_uri(),
        ]
        page = subprocess.run(command, capture_output=True, timeout=120, check=True).stdout.decode()
        return json.loads(html.unescape(re.search(r"<body>(.*)</body>", page, re.S)[1]))

    return run


def brightness(colour):
    return sum(map(int, re.findall(r"\d+", colour)[:3])) / 3


def test_the_page_draws_every_chart_and_keeps_users_text_as_text(look):
    seen = look(1200)
    assert seen["figures"] == ["loss", "scale", "ranges", "speed", "memory"]
    assert len(seen["drawn"]) >= 9 and min(seen["drawn"]) > 0
    assert seen["active"] == 0
    for text in (
        HOSTILE,
        "model.py:2 in head",
        "return x.exp() < 1",
        "~2.40x",
        "t4-fp16, a100-fp16",
    ):
        assert text in seen["text"]
    assert brightness(seen["background"]) > 200


def test_the_page_follows_dark_mode_and_fits_a_phone(look):
    seen = look(360, "--force-dark-mode")
    assert brightness(seen["background"]) < 50
    assert seen["overflow"] == 0


def test_a_run_with_no_results_still_gets_a_page(tmp_path):
    assert "no check ran" in render_page([], tmp_path, [])


def test_the_loss_curve_breaks_where_it_is_not_finite():
    plot = loss_plot({"loss": [2.0, None, 0.0], "reference_loss": [2.0, 1.0, 0.0]})
    assert plot.line == f"M{LEFT:.1f},{TOP:.1f}h0M{RIGHT:.1f},{BOTTOM:.1f}h0"
    assert plot.marks == [((LEFT + RIGHT) / 2, 1)]


def test_a_single_constant_point_can_be_drawn():
    assert loss_plot({"loss": [1.0]}).line == f"M{(LEFT + RIGHT) / 2},{(TOP + BOTTOM) / 2}h0"
    assert [label for _, label in scale_plot({"scale": [8.0]}).y_ticks] == ["2^2", "2^3", "2^4"]


def test_ranges_stand_on_a_log_axis_with_the_dtype_in_its_middle():
    chart = range_chart(RANGES)
    assert (chart.start, chart.width) == (10, 80)
    assert [(s.start, s.width, s.overflows) for s in chart.spans] == [
        (0, 50, False),
        (50, 50, True),
    ]


def test_a_recordings_page_charts_its_scale_skips_and_ranges(look, tmp_path):
    (recording,) = read_folder(Path(__file__).parents[1] / "recorder/released/box")
    (incident,) = recording.incidents.values()
    cause = replace(incident.finding, message=HOSTILE, module=HOSTILE)
    replayed = Replayed(incident=incident, rank=0, outcome="reproduced", reason="", finding=cause)
    page = render_timeline([recording], [replayed], [], tmp_path)
    (tmp_path / "report.html").write_text(page, "utf-8")
    seen = look(360)
    assert seen["figures"] == ["loss", "scale", *["range"] * 4]
    skips = sum(row.skipped for row in recording.rows)
    # Each chart has a line, and the loss a band. The scale marks each skip, the rest the incident.
    assert len(seen["drawn"]) == 7 + skips + 5 and min(seen["drawn"]) > 0
    assert (seen["active"], seen["overflow"]) == (0, 0)
    for text in HOSTILE, "forward-overflow at step 30", f"{skips} skipped", "matmul in 2":
        assert text in seen["text"]
