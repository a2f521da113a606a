import importlib.util
import subprocess
import sys

import pytest


@pytest.mark.skipif(not importlib.util.find_spec("ogbench"), reason="needs ogbench")
def test_a_process_that_has_loaded_no_dataset_knows_the_ids():
    """As one that resumes or evaluates a run."""
    script = (
        "from hotloop.envs import make_env; print(make_env('pointmaze-medium-v0', device='cpu').action_space.shape)"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout == "(2,)\n", result.stderr
