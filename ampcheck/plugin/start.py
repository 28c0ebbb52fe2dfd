"""Refuses bad options before any training, then registers the parts of the plugin."""

import os

import pytest

from ampcheck.plugin.collection import Collection
from ampcheck.plugin.items import BASELINE, PROGRESS, Outcomes
from ampcheck.plugin.layers import Layers
from ampcheck.plugin.progress import Progress
from ampcheck.plugin.reporting import Reporting, option_path
from ampcheck.plugin.requests import take_requests
from ampcheck.report.baseline import read_baseline

STANDARD_ERROR = 2


def start(config: pytest.Config) -> None:
    plugins = config.pluginmanager
    is_worker = hasattr(config, "workerinput")
    layers = Layers.of(config)
    if path := option_path(config, "--ampcheck-baseline"):
        config.stash[BASELINE] = read_baseline(path)
    reporting = None if is_worker else Reporting(config)
    layers.targets(layers.settings({}))  # Refuses an unknown profile or a missing GPU.
    config.stash[PROGRESS] = _progress(config, is_worker)
    plugins.register(Collection(take_requests(config), layers), "ampcheck-collection")
    plugins.register(Outcomes(), "ampcheck-outcomes")
    if reporting:
        plugins.register(reporting, "ampcheck-reporting")
    if plugins.has_plugin("xdist"):
        from ampcheck.plugin.workers import Scheduling

        plugins.register(Scheduling(), "ampcheck-scheduling")


def _progress(config: pytest.Config, is_worker: bool) -> Progress:
    # A copy, made while pytest is not capturing, still reaches the user during a test.
    descriptor = os.dup(STANDARD_ERROR)
    config.add_cleanup(lambda: os.close(descriptor))
    is_terminal = os.isatty(descriptor) and os.environ.get("TERM") != "dumb"
    return Progress(descriptor, in_place=is_terminal and not is_worker)
