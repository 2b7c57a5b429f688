"""`python -m npu_inductor.emulator script.py` runs an unchanged Ascend script on the emulated device."""

import argparse
import runpy
import sys
from pathlib import Path

from npu_inductor import emulator
from npu_inductor.errors import Error


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m npu_inductor.emulator", description="Run a script on an emulated Ascend NPU."
    )
    parser.add_argument(
        "--torch-npu",
        "--torch_npu",
        default=emulator.DEFAULT_TORCH_NPU,
        help="the release to play: 2.9.0, 2.10.0.post4, or 2.12 to 2.14 (default: %(default)s)",
    )
    parser.add_argument("--cann", help="the CANN version (default: the one that torch_npu is paired with)")
    parser.add_argument("--soc", default=emulator.DEFAULT_SOC, help="the chip (default: %(default)s)")
    parser.add_argument(
        "--conditional-nodes",
        action=argparse.BooleanOptionalAction,
        help="whether graphs have conditional nodes (default: from torch_npu 2.12 and CANN 9.1.0)",
    )
    parser.add_argument("--while-nodes", action="store_true", help="add the while node that torch_npu may come to bind")
    parser.add_argument("script", type=Path)
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="passed to the script")
    options = parser.parse_args()
    if not options.script.is_file():
        parser.error(f"there is no file {options.script}")
    try:
        emulator.install(options.soc, options.cann, options.conditional_nodes, options.torch_npu, options.while_nodes)
    except Error as error:
        parser.exit(2, f"{parser.prog}: error: {error}\n")

    sys.argv = [str(options.script), *options.arguments]
    sys.path.insert(0, str(options.script.resolve().parent))
    runpy.run_path(str(options.script), run_name="__main__")


if __name__ == "__main__":
    main()
