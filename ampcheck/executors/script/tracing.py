"""Traces a script's step inside the script's own process."""

from functools import partial
from typing import Any

from torch import nn

from ampcheck.cost.capture import capture, state_of
from ampcheck.cost.ranks import layers_of
from ampcheck.executors.script.measuring import Probe
from ampcheck.hardware.catalog import find_profile
from ampcheck.instrument import private
from ampcheck.instrument.patching import Patches
from ampcheck.instrument.sites import module_names, user_site
from ampcheck.instrument.switches import tf32_switches
from ampcheck.measure.tracing import Method, Traced, uses_scaler
from ampcheck.records.run import is_for_bf16
from ampcheck.virtual.arithmetic import replace_emulated_products
from ampcheck.virtual.gpu import active_gpu


class TraceProbe(Probe):
    """Records the ops of one steady step."""

    def begin(self, model: nn.Module, patches: Patches) -> None:
        self._layers = layers_of(model)
        locate = partial(user_site, module_names(model))
        if self.device.type == "cpu":
            replace_emulated_products(patches)
        self._capture = patches.enter_context(capture(self.device, locate))
        self._capture.recorder.adopt(state_of(model))
        patches.wrap(private.LoaderIterator, "__next__", self._load)

    def _load(self, original: Any, loader: Any) -> Any:
        with self._capture.recorder.paused():
            return original(loader)

    def start(self) -> None:
        self._capture.recorder.mark_steady()

    def stop(self) -> Traced:
        gpu = active_gpu() if self.device.type == "cuda" else None
        trace = self._capture.recorder.trace()
        return Traced(
            trace=trace,
            written_for_bf16=is_for_bf16(self.regions, uses_scaler(trace)),
            scalable=None,
            method=Method.SCRIPT,
            tf32=tf32_switches(),
            made_on=gpu.profile if gpu else find_profile("cpu"),
            profile_facts_read=frozenset(gpu.consulted if gpu else ()),
            attention=dict(self._capture.attention),
            layers=self._layers,
        )
