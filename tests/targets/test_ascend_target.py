"""SoCs and CANN versions: what is detected, and what may be asked for."""

import itertools

import pytest
import torch

from npu_inductor.errors import OptionError
from npu_inductor.targets import ascend, cuda

CPU = torch.device("cpu")
OLDEST_FIRST = [
    "7.0.RC1.alpha005",
    "7.0.RC1",
    "8.0.T63",
    "8.0.RC3",
    "8.0.0",
    "8.1.rc1",
    "8.5.0",
    "9.0.0-beta.2",
    "9.0.0",
    "9.2.RC1",
    "9.2.0.alpha001",
    "9.2.0-beta.1",
    "9.2.0.beta2",
    "9.2.0",
    "9.2.1",
    "9.10.0",
    "10.0.T3",
]


@pytest.fixture(autouse=True)
def no_toolkit(monkeypatch):
    monkeypatch.delenv("ASCEND_HOME_PATH", raising=False)


@pytest.mark.parametrize("spell", [str, str.upper, str.lower])
def test_versions_are_ordered_in_any_letter_case(spell):
    keys = [ascend.version_key(spell(version)) for version in OLDEST_FIRST]
    assert all(older < newer for older, newer in itertools.pairwise(keys))


@pytest.mark.parametrize("version", OLDEST_FIRST)
def test_scatter_reduce_is_refused_before_9_2_0(version):
    refusal = ascend.describe(CPU, None, version).scatter_reduce_refusal()
    if OLDEST_FIRST.index(version) >= OLDEST_FIRST.index("9.2.0"):
        assert refusal is None
    else:
        assert version in refusal and "needs CANN 9.2.0" in refusal


def test_with_nothing_to_detect_it_is_a_910b3_on_an_unknown_cann():
    target = ascend.describe(CPU)
    assert (target.soc, target.cann, target.cores) == ("Ascend910B3", None, 40)
    assert "unknown" in target.scatter_reduce_refusal()


@pytest.mark.parametrize(
    ("file", "text", "found", "is_old"),
    [
        ("ascend_toolkit_install.info", "package_name=toolkit\nversion=9.2.0\ninnerversion=V100\n", "9.2.0", False),
        ("aarch64-linux/ascend_all_cann_install.info", "version=8.1.RC1\n", "8.1.RC1", True),
        ("version.cfg", "# version: 1.0\nruntime_running_version=[7.6.0.1.220:8.0.0]\n", "8.0.0", True),
        ("version.cfg", "runtime_running_version=[9.9.9:nightly]\n", "nightly", True),
        ("version.cfg", "", None, True),
    ],
)
def test_the_version_is_read_from_the_toolkit(tmp_path, monkeypatch, file, text, found, is_old):
    (tmp_path / file).parent.mkdir(exist_ok=True)
    (tmp_path / file).write_text(text)
    monkeypatch.setenv("ASCEND_HOME_PATH", str(tmp_path))
    target = ascend.describe(CPU)
    assert (target.cann, target.scatter_reduce_refusal() is not None) == (found, is_old)


@pytest.mark.parametrize(
    ("name", "full", "cores", "kib"),
    [
        ("Ascend910B1", "Ascend910B1", 48, 192),
        ("910b4", "Ascend910B4", 40, 192),
        ("910_9382", "Ascend910_9382", 48, 192),
        ("Ascend950PR_9579", "Ascend950PR_9579", 48, 248),
    ],
)
def test_a_soc_gives_the_grid_and_the_buffer(name, full, cores, kib):
    target = ascend.describe(CPU, name)
    assert (target.soc, target.max_programs, target.buffer_bytes) == (full, cores, kib * 1024)


@pytest.mark.parametrize(
    ("soc", "version", "message"),
    [("Ascend910_9383", None, "Did you mean 'Ascend910_9382'"), ("", None, "Unknown soc"), (None, "new", "not a CANN")],
)
def test_bad_names_are_refused(soc, version, message):
    with pytest.raises(OptionError, match=message):
        ascend.describe(CPU, soc, version)


def test_only_ascend_lacks_fp64():
    assert (cuda.describe(CPU).has_fp64, ascend.describe(CPU).has_fp64) == (True, False)
