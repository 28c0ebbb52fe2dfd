import pickle
import subprocess
import sys

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from ampcheck.errors import InputError
from ampcheck.hardware.catalog import MAX_EXTENDS, MAX_FILE_BYTES, all_profiles, find_profile
from ampcheck.hardware.fields import FIELDS

NAMES = """cpu k40 k80 m60 p100 p40 gtx1070ti gtx1080ti v100 v100_cudnn7 t4 gtx1660 rtx2060super
    rtx2080ti a100 a100_80gb a10 rtx3090 a6000 l4 l40s rtx4090 h100 b200 rtx5090
    a100_pcie a10g l40 h100_pcie h200 rtx_pro_6000"""
COMPLETE = """\
capability = "8.6"
memory_gib = 12
multiprocessors = 28
bandwidth_gb_s = 360
fp32_tflops = 12.7
"""
quick = settings(
    max_examples=60,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)


@pytest.fixture
def read(tmp_path):
    def read(content, name="mine.toml"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return find_profile(tmp_path / name)

    return read


def test_every_profile_ships_with_its_sources():
    profiles = all_profiles()
    assert sorted(profile.name for profile in profiles) == sorted(NAMES.split())
    assert all(profile.sources for profile in profiles)
    assert [profile.name for profile in profiles if profile.real] == ["cpu"]
    assert set(pickle.loads(pickle.dumps(profiles))) == set(profiles)


def test_reading_profiles_imports_no_torch():
    code = "import sys, ampcheck.cli as c; c.main(['profiles']); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).returncode == 0


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        ("RTX 3090", "rtx3090"),
        ("NVIDIA GeForce GTX 1080 Ti", "gtx1080ti"),
        (" A100-80GB ", "a100_80gb"),
        ("Tesla V100-SXM2-16GB", "v100"),
        ("CPU", "cpu"),
    ],
)
def test_names_as_people_spell_them(typed, name):
    assert find_profile(typed).name == name


def test_an_unknown_name_gets_the_nearest():
    with pytest.raises(InputError, match="Did you mean 'rtx4090'"):
        find_profile("rtx4091")


def test_a_file_overrides_what_it_extends(read):
    read('extends = "V100"\nmemory_gib = 32\n', "parent.toml")
    profile = read('extends = "parent.toml"\ncudnn = "7.6"\nsources = ["mine"]', "My Card.toml")
    assert (profile.name, profile.memory_bytes, profile.cudnn) == ("my_card", 32 * 2**30, (7, 6, 0))
    assert profile.tensor_tflops == 125
    assert profile.sources == ("mine", *find_profile("v100").sources)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_windows_saves_them(read, encoding):
    saved = COMPLETE.replace("memory_gib", "Memory-GiB").replace("\n", "\r\n").encode(encoding)
    assert read(saved) == read(COMPLETE)


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (COMPLETE.replace("memory_gib = 12\n", ""), "'memory_gib' is missing"),
        (COMPLETE.replace("360", "-360"), "'bandwidth_gb_s' must be a number"),
        (COMPLETE.replace("360", "nan"), "'bandwidth_gb_s' must be a number"),
        (COMPLETE.replace("28", "true"), "'multiprocessors' must be a whole number"),
        (COMPLETE.replace("8.6", "Ampere"), "'capability' must be a version"),
        (COMPLETE.replace("fp32_tflops", "fp32_tflop"), "Did you mean 'fp32_tflops'"),
        (COMPLETE + "MEMORY_GIB = 1", "'memory_gib' is given twice"),
        ('extends = "a101"', "'extends'"),
        ('extends = "gone.toml"', "'extends'"),
        ('extends = "mine.toml"', "'extends' forms a cycle: mine.toml -> mine.toml"),
        ("memory_gib =", "cannot be read as TOML"),
        (b"\x80\x81", "cannot be read as TOML"),
        pytest.param("#" * (MAX_FILE_BYTES + 1), "larger than a profile may be", id="large"),
        pytest.param("sources = " + "[" * 20_000 + "]" * 20_000, "deep|nested", id="deep"),
    ],
)
def test_a_bad_file_is_refused_with_its_name_and_field(read, content, complaint):
    with pytest.raises(InputError, match=complaint) as refusal:
        read(content)
    assert "mine.toml" in str(refusal.value)


def test_a_long_chain_of_extends_is_refused(read):
    read(COMPLETE, "0.toml")
    for number in range(MAX_EXTENDS):
        assert read(f'extends = "{number}.toml"', f"{number + 1}.toml").multiprocessors == 28
    with pytest.raises(InputError, match="nests over"):
        read(f'extends = "{MAX_EXTENDS}.toml"')


_VALUES = st.one_of(
    st.integers().map(str),
    st.floats().map(str),
    st.text("abt048./~ ", max_size=6).map('"{}"'.format),
    st.sampled_from(["true", "[]", "[8, 0]", "{a = 1}", "2024-01-01", '"\\u0000.toml"']),
)


@quick
@given(field=st.sampled_from(sorted(FIELDS)), value=_VALUES)
def test_any_value_gives_a_sound_profile_or_a_refusal(read, field, value):
    lines = [line for line in COMPLETE.splitlines() if not line.startswith(field)]
    try:
        profile = read("\n".join([*lines, f"{field} = {value}"]))
    except InputError as error:
        assert "mine.toml" in str(error) and field in str(error)
    else:
        assert min(profile.memory_bytes, profile.fp32_tflops, profile.bandwidth_gb_s) > 0
        assert hash(profile) == hash(pickle.loads(pickle.dumps(profile)))


@quick
@given(st.binary(max_size=40))
def test_any_bytes_are_refused_in_one_message(read, content):
    with pytest.raises(InputError, match=r"mine\.toml"):
        read(content)
