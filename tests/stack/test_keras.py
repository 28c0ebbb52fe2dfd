"""Keras 3 on its torch backend, which updates its weights and scales its loss by itself."""

from importlib.util import find_spec

import pytest
from checking import NUMERIC, assert_quiet, by_check

import ampcheck

FIT = """
import keras, numpy
from keras import layers

keras.mixed_precision.set_global_policy("mixed_float16")
x = numpy.random.rand(2000, 16).astype("float32")
hidden = [layers.Dense(32, activation="gelu"), layers.Lambda(lambda t: (t + OFFSET) - OFFSET)]
model = keras.Sequential([keras.Input((16,)), *hidden, layers.Dense(4, dtype="float32")])
model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
model.fit(x, x[:, :4].argmax(1), epochs=5, validation_split=0.1)
"""


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("keras"), reason="Keras is not installed.")
def test_a_fit_passes_and_a_fault_in_it_is_found(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def examine(offset, checks):
        (tmp_path / "fit.py").write_text(FIT.replace("OFFSET", offset))
        settings = {"profiles": "t4", "modes": "fp16", "steps": 5, "checks": checks}
        return by_check(ampcheck.check(script="KERAS_BACKEND=torch python fit.py", **settings))

    assert_quiet(examine("0", NUMERIC))
    cause = examine("4000", "gradients")["gradients"].findings[0]
    assert (cause.code, cause.line) == ("precision-loss", 7)
