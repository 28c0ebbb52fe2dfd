"""Choosing among GPUs and sharing one. A script stands in for nvidia-smi, and no GPU takes part."""

import os
import sys
import threading
from dataclasses import replace

import pytest
import torch
from processes import wait_for

from ampcheck import virtual_gpu
from ampcheck.drivers.processes import server
from ampcheck.drivers.processes.turns import turn_on
from ampcheck.hardware import visibility
from ampcheck.hardware.catalog import find_profile
from ampcheck.hardware.detect import detect_gpu

pytestmark = [
    pytest.mark.usefixtures("virtual_gpus_are_detected"),
    pytest.mark.skipif(sys.platform == "win32", reason="needs sh and fork"),
]
UUIDS = [f"GPU-00000000-0000-0000-0000-{index:012}" for index in range(3)]


@pytest.fixture
def three_cards(tmp_path, monkeypatch):
    rows = [f"{n}, {UUIDS[n]}, {free}" for n, free in enumerate([500, 9000, 3000])]
    tool = tmp_path / "nvidia-smi"
    tool.write_text("#!/bin/sh\n" + "".join(f"echo {row}\n" for row in rows))
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv(visibility.VISIBLE, "")
    monkeypatch.setenv(visibility.ORDER, "")
    monkeypatch.delenv(visibility.ORDER)
    monkeypatch.setattr(visibility, "_driver_has_started", lambda: False)
    visibility.listed_cards.cache_clear()
    yield
    visibility.listed_cards.cache_clear()


@pytest.mark.parametrize(
    ("given", "wanted"),
    [
        (None, "1,2,0"),
        ("0,2", "2,0"),
        (f"{UUIDS[0]},1", f"1,{UUIDS[0]}"),
        ("0,-1,1", "0,-1,1"),
        ("", ""),
    ],
)
def test_the_freest_visible_card_becomes_the_first(three_cards, monkeypatch, given, wanted):
    if given is None:
        monkeypatch.delenv(visibility.VISIBLE)
    else:
        monkeypatch.setenv(visibility.VISIBLE, given)
    visibility.put_freest_first()
    assert os.environ[visibility.VISIBLE] == wanted


@pytest.mark.parametrize("order", [None, "PCI_BUS_ID", "FASTEST_FIRST"])
def test_indices_are_used_only_if_cuda_counts_as_nvidia_smi_does(three_cards, monkeypatch, order):
    monkeypatch.delenv(visibility.VISIBLE)
    if order:
        monkeypatch.setenv(visibility.ORDER, order)
    visibility.put_freest_first()
    first = os.environ[visibility.VISIBLE].split(",")[0]
    wanted = (order, UUIDS[1]) if order == "FASTEST_FIRST" else ("PCI_BUS_ID", "1")
    assert (os.environ[visibility.ORDER], first) == wanted


def test_once_the_driver_has_started_the_freest_is_chosen_where_it_stands(three_cards, monkeypatch):
    monkeypatch.setenv(visibility.VISIBLE, "0,1,2")
    monkeypatch.setattr(visibility, "_driver_has_started", lambda: True)
    with virtual_gpu("t4", count=3), monkeypatch.context() as inside:
        inside.setattr(torch.cuda, "mem_get_info", lambda index: pytest.fail("made a context"))
        assert detect_gpu().device_index == 1
    assert os.environ[visibility.VISIBLE] == "0,1,2"


def test_runs_share_a_gpu_and_a_measurement_waits_for_them(tmp_path, monkeypatch):
    monkeypatch.setenv(visibility.VISIBLE, f"{tmp_path}-a,{tmp_path}-b")
    gpu, entered = replace(find_profile("t4"), real=True), []

    def start(name, profile, alone):
        def take_turn():
            with turn_on(profile, alone=alone):
                entered.append(name)

        (thread := threading.Thread(target=take_turn)).start()
        return thread

    with turn_on(gpu, alone=False):
        start("another run", gpu, alone=False).join()
        start("on another GPU", replace(gpu, device_index=1), alone=True).join()
        start("timing", gpu, alone=True).join(0.5)
        assert entered == ["another run", "on another GPU"]
    assert wait_for(lambda: "timing" in entered, 20)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("starts_cuda", [False, True])
def test_a_server_imports_ahead_only_what_leaves_cuda_usable(monkeypatch, starts_cuda):
    started = []
    monkeypatch.setattr(server, "_use_cuda", lambda: not any(started))
    assert server.leaves_cuda_usable(lambda: started.append(starts_cuda)) != starts_cuda
    assert started == []
