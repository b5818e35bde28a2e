"""With no GPU, the CUDA tests run on the simulated card, in a process of their own."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

CHECKOUT = Path(__file__).parents[1]


@pytest.mark.skipif(torch.cuda.is_available(), reason="the CUDA tests run on the real card")
def test_the_cuda_tests_pass_on_the_simulated_card():
    ran = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-m", "cuda"], cwd=CHECKOUT, capture_output=True, text=True
    )
    if unusable := re.search("the simulated card does not work.*", ran.stdout):
        pytest.skip(unusable[0])
    assert ran.returncode == 0, ran.stdout + ran.stderr
    assert int(re.search(r"(\d+) passed", ran.stdout)[1]) > 30
