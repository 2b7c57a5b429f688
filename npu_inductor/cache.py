"""The cache on disk, as users and the command line see it."""

from npu_inductor.runtime.store import Info, Usage, clear, info

__all__ = ["Info", "Usage", "clear", "info"]
