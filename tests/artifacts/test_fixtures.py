"""Files that earlier releases wrote still load and run. If this fails, mend the reader and leave the files alone."""

import artifact_fixtures
import pytest
import torch

import npu_inductor
from npu_inductor.errors import KernelIndexError
from npu_inductor.plan import FORMAT_VERSION, For, While, all_steps
from npu_inductor.runtime import artifact


# A parameter called `target` would put the tensors on the GPU, and these files are loaded on the CPU.
@pytest.mark.parametrize("made_for", artifact_fixtures.OPTIONS)
@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_it_runs(version, made_for):
    run = npu_inductor.load(artifact_fixtures.FOLDER / f"v{version}_{made_for}.npuz", device="cpu")
    model = artifact_fixtures.model()
    assert (run.manifest.version, run.plan.target) == (version, made_for)
    for ids, by in [([3], 2.0), ([9, 0, 4, 4, 7], -2.0), ([1, 2], 2.0)]:
        ids, shift = torch.tensor(ids), {"by": torch.full((8,), by)}
        with torch.no_grad():
            torch.testing.assert_close(run(ids, shift=shift), model(ids, shift=shift))
    with pytest.raises(KernelIndexError):
        run(torch.tensor([10]), shift=shift)


@pytest.mark.parametrize("made_for", artifact_fixtures.OPTIONS)
@pytest.mark.parametrize("version", range(2, FORMAT_VERSION + 1))
def test_it_decodes(version, made_for):
    run = npu_inductor.load(artifact_fixtures.FOLDER / f"v{version}_decoder_{made_for}.npuz", device="cpu")
    model = artifact_fixtures.model(artifact_fixtures.DECODER_SOURCE)
    assert (run.manifest.version, run.plan.target) == (version, made_for)
    for position, trips in enumerate([3, 0, 9]):
        args = (torch.arange(16.0)[None] * (position + 1)).sin(), torch.tensor([position]), torch.tensor(trips)
        with torch.no_grad():
            torch.testing.assert_close(run(*args), model(*args))
    torch.testing.assert_close(run.state, {"keys": model.keys, "values": model.values})


@pytest.mark.parametrize("made_for", artifact_fixtures.OPTIONS)
def test_the_decoder_holds_what_version_2_added(made_for):
    found = artifact.read(artifact_fixtures.FOLDER / f"v2_decoder_{made_for}.npuz")
    plan, steps = found.plan, list(all_steps(found.plan.steps))
    assert "int8" in {weight.dtype for weight in found.manifest.weights.values()}
    assert (len(plan.mutated), len(plan.loops), plan.fallbacks) == (2, 4, ())
    if made_for != "host":
        assert [loop.strategy for loop in plan.loops] == ["kernel", "kernel", "predicated", "unrolled"]
        assert [step.is_predicated for step in steps if isinstance(step, While)] == [made_for == "ascend"]
        assert any(isinstance(step, For) for step in steps)
        assert sum("tl.dot(" in kernel.source for kernel in plan.kernels) == 2  # the projections, and attention
