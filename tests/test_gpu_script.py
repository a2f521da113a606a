"""benchmarks/gpu.py keeps what each part has printed, whatever becomes of the part. CI also rehearses it whole."""

import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest
from waiting import is_gone, wait_until

SCRIPT = Path(__file__).parents[1] / "benchmarks" / "gpu.py"


@pytest.fixture
def gpu():
    spec = importlib.util.spec_from_file_location("gpu_script", SCRIPT)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def test_each_stage_fits_in_eight_minutes_and_eight_files(gpu):
    for stage, parts in gpu.STAGES.items():
        limits = [part.seconds + gpu.SECONDS_TO_STOP for part in parts.values()]
        assert (max if stage == "correctness" else sum)(limits) <= gpu.STAGE_SECONDS and len(parts) < 8


def test_a_crash_a_hang_and_a_missing_package_spoil_no_other_part(gpu, tmp_path, monkeypatch):
    hang = "import subprocess, time; print(subprocess.Popen(['sleep', '600']).pid, flush=True); time.sleep(600)"
    code = {"ppo": "print('a figure'); 1 / 0", "fmq": hang, "acting": "print('the last figure')"}
    monkeypatch.setattr(gpu, "part_command", lambda name, *_: [sys.executable, "-c", code[name]])
    parts = {name: gpu.PARTS[name] for name in code} | {"doom": gpu.Part("", 1, ("no_such_package",))}
    outcomes = gpu.run_stage("figures", parts, tmp_path, "cuda", seconds=5)
    assert [outcome.split()[0] for outcome in outcomes] == ["FAILED", "FAILED:", "passed", "skipped,"]
    report = (tmp_path / "report.md").read_text()
    assert all(text in report for text in ("a figure", "ZeroDivisionError", "out of time", "the last figure"))
    child = int((tmp_path / "fmq.md").read_text().splitlines()[2])
    wait_until(lambda: is_gone(child))


def test_it_starts_with_no_package_installed_and_names_an_unknown_part(tmp_path):
    done = subprocess.run([sys.executable, "-S", SCRIPT, tmp_path, "dom"], capture_output=True, text=True)
    assert done.returncode == 2 and "dom is no stage or part" in done.stderr
