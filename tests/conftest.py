import os

import pytest
import torch

os.environ["NPU_INDUCTOR_VERIFY"] = "1"


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
