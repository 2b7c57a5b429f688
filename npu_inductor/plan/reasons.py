"""Lists the reasons why an op runs eagerly, each with what the user can do about it."""

import enum
from typing import Annotated

from npu_inductor.errors import Error


class Reason(enum.Enum):
    NO_LOWERING = ("it has no lowering", "Write it with supported ops if it is hot.")
    CUSTOM_OP = ("it is a custom op", "If it only launches kernels, pass it to npu_inductor.mark_capturable.")
    DATA_DEPENDENT = ("the size of its result depends on the data", "A mask and `where` keep sizes fixed.")
    EFFECT = ("it has a side effect", "It runs in program order; move it out of the hot path if you can.")
    DTYPE = ("kernels do not handle its dtype or layout", "Use a real, strided tensor of a common dtype.")
    DEVICE = ("it works on another device than the rest of the graph", "Keep the tensors on one device.")
    ARGUMENTS = ("its lowering does not cover these arguments", "See the detail for which.")
    HARDWARE = ("the device lacks what it needs", "See the detail; another dtype often avoids it.")
    OLD_CANN = ("this CANN is too old for it", 'Upgrade CANN, or pass options={"scatter": "kernel"}.')
    OPTION = ("an option asks for it", "Leave the option at its default.")

    def __init__(self, text: str, advice: str) -> None:
        self.text, self.advice = text, advice

    def explain(self, detail: str) -> str:
        return f"{self.text}: {detail}" if detail else self.text


# A plan holds a reason by its name, which is what users see. The codec refuses any other string.
ReasonName = Annotated[str, Reason]


class Unsupported(Error):
    """Has the op that is being lowered run eagerly. No other exception has that effect."""

    def __init__(self, reason: Reason, detail: str = "") -> None:
        super().__init__(reason.explain(detail))
        self.reason, self.detail = reason, detail
