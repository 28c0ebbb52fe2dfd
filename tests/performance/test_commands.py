import io
from dataclasses import replace

import pytest
from checking import write_model

from ampcheck import virtual_gpu
from ampcheck.cli import main
from ampcheck.hardware.catalog import all_profiles, find_profile
from ampcheck.performance.cost import calibration
from ampcheck.performance.cost.pricing import Pricer
from ampcheck.performance.cost.work import Product


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(calibration, "SECONDS", 0)
    monkeypatch.setattr(calibration, "_COPIED_BYTES", 2**20)
    monkeypatch.setattr(calibration, "_LARGEST_MATRIX", 256)


def rows(capsys):
    return [line.split() for line in capsys.readouterr().out.splitlines() if line]


def test_profiles_lists_what_each_gpu_supports(capsys):
    assert main(["profiles"]) == 0
    listed = {row[0]: row for row in rows(capsys)}
    assert {profile.name for profile in all_profiles()} <= set(listed)
    assert "bf16" in listed["a100"] and "bf16" not in listed["t4"]
    assert "none" in listed["gtx1660"]
    assert "nvfp4" in listed["b200"] and "fp8" in listed["h100"] and "nvfp4" not in listed["h100"]


def test_a_name_that_the_locale_cannot_print_is_escaped(tmp_path, monkeypatch):
    (tmp_path / "ours.toml").write_text('extends = "t4"\ndevice_name = "Zoë"', encoding="utf-8")
    monkeypatch.setattr(
        "sys.stdout", stdout := io.TextIOWrapper(io.BytesIO(), "ascii", "surrogateescape")
    )
    assert main(["profiles", str(tmp_path / "ours.toml")]) == 0
    stdout.seek(0)
    assert r"Zo\xeb" in stdout.read()


def test_compare_gives_no_figure_for_a_mode_that_it_cannot_estimate(tmp_path, capsys):
    write_model(tmp_path)
    assert main(["compare", "model", "--profile", "b200", "--mode", "bf16,mxfp8"]) == 0
    *table, last = rows(capsys)
    assert [row[1] for row in table if row[0] == "b200"] == ["baseline", "bf16"]
    assert "no estimate for mxfp8" in " ".join(last)


def test_compare_has_a_row_for_each_mode_that_a_gpu_has(tmp_path, capsys):
    write_model(tmp_path)
    assert main(["compare", "model", "--profile", "t4,A100", "--batch-size", "1000000"]) == 0
    title, _, *table, fastest, _ = rows(capsys)
    assert fastest[0] == "Fastest" and fastest[5] == "a100"
    assert "1,000,000:" in title and "estimated," in title
    modes = {"t4": ["baseline", "fp16"], "a100": ["baseline", "fp16", "bf16"]}
    assert [row[:2] for row in table] == [[gpu, mode] for gpu in modes for mode in modes[gpu]]
    assert float(table[1][3]) == pytest.approx(float(table[0][2]) / float(table[1][2]), rel=0.05)
    largest, rate, *split = (float(cell.replace(",", "")) for cell in table[1][5:11])
    assert 1 < rate / (1e6 / float(table[1][2]) * 1e3) < 1.3 and largest > 1e6
    assert split[:3] == [0, 0, 0] and split[3] > 100


def test_compare_says_in_words_that_nothing_fits_and_what_the_baseline_is(tmp_path, capsys):
    model = """
        def make_model():
            with torch.device("meta"):
                return nn.Sequential(nn.Linear(16, 2**16), nn.Linear(2**16, 2**16)).bfloat16()

        def compute_loss(model, batch):
            return model(batch[0].bfloat16()).mean()
    """
    write_model(tmp_path, model)
    assert main(["compare", "model", "--profile", "l4", "--mode", "bf16"]) == 0
    title, _, baseline, *_ = (" ".join(row) for row in rows(capsys))
    assert "own weights make it compute in bfloat16" in title
    assert "none fits - 8,194 8,194 16,388" in baseline and "does not fit" in baseline


def test_compare_takes_a_script_with_its_arguments(tmp_path, capsys):
    (tmp_path / "train.py").write_text(
        "import sys, torch\n"
        "model = torch.nn.Linear(1024, int(sys.argv[1])).cuda()\n"
        "optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)\n"
        "for _ in range(9):\n"
        "    optimizer.zero_grad()\n"
        "    model(torch.ones(4, 1024).cuda()).mean().backward()\n"
        "    optimizer.step()\n"
    )
    assert main(["compare", "train.py 512", "--profile", "t4", "--mode", "fp32"]) == 0
    baseline = rows(capsys)[2]
    assert baseline[:2] == ["t4", "baseline"] and baseline[6:9] == ["2", "2", "2"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["compare", "modle"], "model"),
        (["compare", "model", "--profile", "t5"], "Did you mean 't4'"),
        (["compare", "model", "--profile", "cpu"], "estimates GPUs"),
        (["compare", "model", "--batch-size", "0"], "batch_size"),
        (["compare", "model"], "raises ZeroDivisionError"),
        (["calibrate", "-o", "model.py"], "must end in .toml"),
        (["calibrate", "-o", "taken.toml"], "--force"),
    ],
)
def test_bad_input_is_one_message(tmp_path, capsys, arguments, message):
    write_model(tmp_path, "def compute_loss(model, batch): return 1 / 0")
    (tmp_path / "taken.toml").touch()
    assert main(arguments) == 2
    assert message in capsys.readouterr().err


def test_calibrate_writes_a_profile_of_the_cpu(monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    assert main(["calibrate"]) == 0
    profile = find_profile("cpu_calibrated.toml")
    assert profile.is_cpu
    assert min(profile.fp32_tflops, profile.bandwidth_gb_s, profile.host_us_per_op) > 0


@pytest.mark.usefixtures("virtual_gpus_are_detected")
def test_calibrate_recovers_the_rates_of_a_throttled_gpu(monkeypatch):
    card = find_profile("a100")
    slow = replace(card, fp32_tflops=12, tensor_tflops=200, tf32_tflops=100, sustained_clock=1)
    timed_matmul = calibration._timed_matmul

    def as_on_the_slow_card(mode, device):
        small, _ = timed_matmul(mode, device)
        product = Product(m=8192, n=8192, k=8192, dtype=small.dtype, bytes=0, sizes=())
        return product, Pricer(slow, mode).seconds(product)

    monkeypatch.setattr(calibration, "_timed_matmul", as_on_the_slow_card)
    with virtual_gpu(card):
        assert main(["calibrate", "-o", "mine.toml"]) == 0
    found = find_profile("mine.toml")
    assert (found.capability, found.cudnn, found.real) == (card.capability, card.cudnn, False)
    rates = found.fp32_tflops, found.tensor_tflops, found.tf32_tflops
    assert rates == pytest.approx((12, 200, 100), rel=0.01)
