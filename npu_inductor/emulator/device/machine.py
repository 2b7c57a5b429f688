"""Describes the card, the CANN and the torch_npu that the emulator stands in for."""

from dataclasses import dataclass

from npu_inductor.emulator.device import stacks
from npu_inductor.errors import DeviceError, OptionError
from npu_inductor.targets import ascend

DEVICE_COUNT = 2

_CONDITIONAL_NODES_FROM = "9.1.0"
_FAMILY_950 = "Ascend950"


@dataclass(frozen=True)
class Machine:
    soc: str
    cann_version: str
    conditional_nodes: bool
    stack: stacks.Stack
    while_nodes: bool = False

    def has_cann(self, version: str) -> bool:
        return _order(self.cann_version) >= _order(version)

    @property
    def family(self) -> str:
        return self.soc if self.soc in ascend.SOCS else _FAMILY_950

    @property
    def cores(self) -> ascend.Soc:
        return ascend.SOCS[self.family]

    @property
    def has_scatter_reduce(self) -> bool:
        return self.has_cann(ascend.SCATTER_REDUCE_CANN) and self.family != _FAMILY_950

    @property
    def binds_if_nodes(self) -> bool:
        return self.stack.binds_if_nodes or self.conditional_nodes

    @property
    def attends_with_v3(self) -> bool:
        return self.stack.has_attention_v3 and self.family != _FAMILY_950

    @property
    def pools_with_indices(self) -> bool:
        return self.stack.has_attention_v3 and self.family == _FAMILY_950


_current: Machine | None = None


def _order(version: str) -> tuple[int, ...]:
    if version == "":  # What torch_npu answers when it cannot tell. It counts as older than any.
        return ()
    if not isinstance(version, str) or (key := ascend.version_key(version)) is None:
        raise OptionError(f"{version!r} is not a CANN version. Write one like '9.2.0' or '8.1.RC1'.")
    return key


def describe(
    soc: str, cann_version: str | None, conditional_nodes: bool | None, torch_npu: str, while_nodes: bool = False
) -> Machine:
    if not isinstance(soc, str) or (full_name := ascend.find_soc(soc)) is None:
        raise OptionError(f"Unknown soc {soc!r}. Known: {', '.join(sorted(ascend.SOCS))}.")
    if not isinstance(conditional_nodes, bool | None):
        raise OptionError(f"conditional_nodes must be True, False or None, not {conditional_nodes!r}.")
    if not isinstance(while_nodes, bool):
        raise OptionError(f"while_nodes must be True or False, not {while_nodes!r}.")
    stack = stacks.find(torch_npu)
    cann_version = stack.cann_version if cann_version is None else cann_version
    has_nodes = _order(cann_version) >= _order(_CONDITIONAL_NODES_FROM) and stack.binds_if_nodes
    has_nodes = has_nodes if conditional_nodes is None else conditional_nodes
    if while_nodes and not has_nodes:
        raise OptionError("while_nodes needs conditional nodes. Play a newer stack, or give conditional_nodes=True.")
    return Machine(full_name, cann_version, has_nodes, stack, while_nodes)


def current() -> Machine:
    if _current is None:
        raise DeviceError("The emulator is not installed. Call npu_inductor.emulator.install() first.")
    return _current


def set_current(machine: Machine) -> None:
    global _current
    _current = machine
