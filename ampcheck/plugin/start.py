"""Checks the options before any training starts, and registers the parts of the plugin."""

import os
import sys
from contextlib import ExitStack, suppress

import pytest

from ampcheck.api.collect import require_revision
from ampcheck.cases.ids import TestId
from ampcheck.cases.requests import Request, module_requests, script_request
from ampcheck.drivers.sandbox.kernel import gaps
from ampcheck.interrupts import interrupting_on_sigterm
from ampcheck.plugin.collection import Collection
from ampcheck.plugin.items import BASELINE, PROGRESS, Outcomes
from ampcheck.plugin.layers import layers_of
from ampcheck.plugin.options import typed
from ampcheck.plugin.reporting import Reporting, option_path
from ampcheck.report.baseline import read_baseline
from ampcheck.report.progress import Progress, status_for

STANDARD_ERROR = 2


def start(config: pytest.Config) -> None:
    plugins = config.pluginmanager
    is_worker = hasattr(config, "workerinput")
    layers = layers_of(config)
    if path := option_path(config, "--ampcheck-baseline"):
        config.stash[BASELINE] = read_baseline(path)
    reporting = None if is_worker else Reporting(config)
    layers.targets(layers.settings({}))  # Refuses an unknown profile or a missing GPU.
    stack = ExitStack()
    config.add_cleanup(stack.close)
    stack.enter_context(interrupting_on_sigterm())
    config.stash[PROGRESS] = _progress(config, is_worker)
    requests = _take_requests(config)
    require_revision(requests, layers)
    if not is_worker and any(request.script for request in requests) and (warning := gaps()):
        print(f"ampcheck: {warning}", file=sys.stderr, flush=True)
    plugins.register(Collection(requests, layers), "ampcheck-collection")
    plugins.register(Outcomes(), "ampcheck-outcomes")
    if reporting:
        plugins.register(reporting, "ampcheck-reporting")
    if plugins.has_plugin("xdist"):
        from ampcheck.plugin.workers import Scheduling, Turns

        plugins.register(Scheduling(), "ampcheck-scheduling")
        if is_worker:
            plugins.register(Turns(), "ampcheck-turns")


def _take_requests(config: pytest.Config) -> list[Request]:
    """Returns the cases to check. It removes their test ids from the paths that pytest collects."""
    modules, scripts = typed(config, "--ampcheck"), typed(config, "--ampcheck-script")
    has_paths = config.args_source == pytest.Config.ArgsSource.ARGS
    # An editor reruns one test by giving its id as a path.
    ids = [arg for arg in config.args if has_paths and TestId.parse(arg).is_whole]
    config.args[:] = [arg for arg in config.args if arg not in ids]
    if (modules or scripts) and not has_paths:
        config.args.clear()
    if config.args:
        modules = config.getoption("--ampcheck") or []
        scripts = config.getoption("--ampcheck-script") or []
    folders = [config.invocation_params.dir, config.rootpath]
    return [
        *(request for text in (*modules, *ids) for request in module_requests(text, folders)),
        *(script_request(text, folders) for text in scripts),
    ]


def _progress(config: pytest.Config, is_worker: bool) -> Progress:
    # A copy, made while pytest is not capturing, still reaches the user during a test.
    descriptor = os.dup(STANDARD_ERROR)
    config.add_cleanup(lambda: os.close(descriptor))

    def write(text: str) -> None:
        with suppress(OSError):  # A closed pipe is no reason to stop the check.
            os.write(descriptor, text.encode(errors="replace"))

    return Progress(write, status_for(os.isatty(descriptor) and not is_worker))
