import subprocess
import sys

from tests.conftest import ROOT


def test_training_keep_error_bars_and_the_calculator_run_on_a_second_device():
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "tests/gpu/on_second_device.py"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, (done.stdout + done.stderr)[-6000:]
