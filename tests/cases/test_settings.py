import pickle
from dataclasses import fields
from pathlib import Path

import pytest

from ampcheck.cases.settings import SETTING_NAMES, Settings, combine, make_settings, read_layer
from ampcheck.errors import InputError
from ampcheck.hardware.catalog import find_profile
from ampcheck.hardware.modes import find_mode
from ampcheck.hardware.target import Target
from ampcheck.plugin.options import INI_HELP
from ampcheck.verdict import Finding

CODE = "forward-overflow"


def ignored(ignore, module="encoder.ff", profile="rtx3090", mode="fp16", code=CODE):
    target = Target(profile=find_profile(profile), mode=find_mode(mode))
    finding = Finding(code=code, message="", fix="", module=module)
    return make_settings(ignore=ignore).ignored(finding, target)


def test_every_setting_has_a_reader_and_an_ini_option():
    internal = {"given", "is_at_full_size", "files"}
    assert {f.name for f in fields(Settings)} - internal == set(SETTING_NAMES) == set(INI_HELP)


def test_a_value_equal_to_the_default_still_counts_as_set():
    settings = make_settings(min_speedup=1.0, batch_size=None)
    assert settings.is_set("min_speedup")
    assert not settings.is_set("batch_size")
    assert not settings.is_set("ignore")


def test_settings_can_be_sent_to_another_process():
    settings = make_settings(steps=3, ignore={CODE: "known"}, input_range=[0, 1])
    assert pickle.loads(pickle.dumps(settings)) == settings


def test_later_layers_win_and_ignores_add_up():
    ini = read_layer({"steps": 1, "seed": 1, "ignore": {CODE: "ini"}}, "ini")
    module = read_layer({"steps": 2, "ignore": {CODE: "module"}}, "module")
    settings = combine(ini, module)
    assert (settings.steps, settings.seed) == (2, 1)
    assert [rule.reason for rule in settings.ignore] == ["module", "ini"]


@pytest.mark.parametrize(
    ("key", "given", "name", "value"),
    [
        ("\ufeffSteps ", " 12\r\n", "steps", 12),
        ("steps", '"12"', "steps", 12),
        ("Min Speedup", "1.5", "min_speedup", 1.5),
        ("modes", "FP16, bfloat16,\n float16", "modes", ("fp16", "bf16")),
        ("modes", "fp16 bf16", "modes", ("fp16", "bf16")),
        ("modes", "BF16 true", "modes", ("bf16_true",)),
        ("checks", ["Tensor Cores", "runs"], "checks", ("runs", "tensor_cores")),
        ("checks", "parity runs", "checks", ("runs", "parity")),
        ("profiles", "RTX 3090, t4", "profiles", ("RTX 3090", "t4")),
        ("profiles", {"t4", "a100"}, "profiles", ("a100", "t4")),
        ("loss-scale", "Dynamic", "loss_scale", "dynamic"),
        ("loss_scale", "128", "loss_scale", 128.0),
        ("input_range", "(-1, 255)", "input_range", (-1.0, 255.0)),
    ],
)
def test_spellings(key, given, name, value):
    assert read_layer({key: given}, "AMPCHECK") == {name: value}


@pytest.mark.parametrize(
    ("raw", "message"),
    [
        ({"stpes": 3}, "Unknown setting 'stpes' in AMPCHECK. Did you mean 'steps'"),
        ({"steps": 10**9}, "steps in AMPCHECK must be a whole number from 1 to 10,000"),
        ({"steps": 10**400}, "whole number"),
        ({"steps": 0}, "whole number"),
        ({"steps": 2.5}, "whole number"),
        ({"steps": True}, "whole number"),
        ({"steps": 1, "STEPS": 2}, "set twice"),
        ({"min_speedup": "1,5"}, "a number of 0 or more, not '1,5'"),
        ({"min_speedup": float("nan")}, "a number of 0 or more"),
        ({"min_tensor_core_share": 50}, "from 0 to 1"),
        ({"max_memory_mib": -1}, "above 0"),
        ({"modes": "fp61"}, "Unknown mode 'fp61'"),
        ({"modes": []}, "at least one name"),
        ({"checks": ["partiy"]}, "Did you mean 'parity'"),
        ({"profiles": 3090}, "a name or a list of names"),
        ({"loss_scale": 0}, '"dynamic" or a number above 0'),
        ({"input_range": (1, 0)}, "low then high"),
        ({"ignore": {"forward-overflw": "x"}}, "Did you mean 'forward-overflow'"),
        ({"ignore": [CODE]}, "needs a reason"),
        ({"ignore": {CODE: {"modul": "head", "reason": "x"}}}, "Did you mean 'module'"),
        ({"ignore": {CODE: True}}, "must be"),
        (["steps"], "must be a dict of settings, not list"),
    ],
)
def test_bad_settings_are_refused_with_their_cause(raw, message):
    with pytest.raises(InputError) as caught:
        read_layer(raw, "AMPCHECK")
    assert message in str(caught.value)


def test_a_profile_file_is_found_from_where_it_was_named():
    layer = read_layer({"profiles": ["t4", "gpus/mine.toml"]}, "AMPCHECK", Path("/project"))
    assert layer["profiles"] == ("t4", str(Path("/project/gpus/mine.toml")))


@pytest.mark.parametrize(
    "ignore",
    [
        {CODE: {"module": "encoder", "profile": "RTX 3090", "mode": "FP16", "reason": "a: b"}},
        [{"code": CODE, "module": "enc*", "profile": "rtx3090", "mode": "fp16", "reason": "a: b"}],
        "Forward_Overflow module=encoder profile = RTX 3090 mode=float16: a: b",
    ],
)
def test_a_narrowed_ignore_covers_only_what_it_names(ignore):
    assert ignored(ignore) == "a: b"
    assert ignored(ignore, module="head") is None
    assert ignored(ignore, module=None) is None
    assert ignored(ignore, profile="t4") is None
    assert ignored(ignore, mode="bf16") is None
    assert ignored(ignore, code="another") is None


def test_a_module_path_is_no_mere_prefix():
    ignore = {CODE: {"module": "block.1", "reason": "known"}}
    assert ignored(ignore, module="block.1.ff") == "known"
    assert ignored(ignore, module="block.10") is None
