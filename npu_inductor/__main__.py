"""`python -m npu_inductor` is the `npu-inductor` command."""

import sys

from npu_inductor.cli import main

if __name__ == "__main__":
    sys.exit(main())
