import pytest
import torch

from npu_inductor.codegen.emitter import Emitter


@pytest.fixture(autouse=True)
def compiled_anew():
    torch.compiler.reset()


@pytest.fixture
def plant():
    """`plant(old, new)` edits the text of every kernel, until `plant.remove()`."""
    patch, register = pytest.MonkeyPatch(), Emitter.register

    def plant(old, new):
        def faulty(self, kernel, text, *args, **fields):
            return register(self, kernel, text.replace(old, new), *args, **fields)

        patch.setattr(Emitter, "register", faulty)

    plant.remove = patch.undo
    yield plant
    patch.undo()
