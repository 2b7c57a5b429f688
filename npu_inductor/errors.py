"""Every error that a user can meet, in one place."""


class Error(Exception):
    """The base of all our errors."""


class OptionError(Error, ValueError):
    """An option is unknown, or cannot be honoured."""


class ToolchainError(Error):
    """A compiler or package that the target needs is missing or failed."""


class FallbackError(Error):
    """An op would run eagerly under `fallback="error"`."""


class LimitError(Error):
    """The program passes a stated limit of size or nesting."""


class InternalError(Error):
    """A fault in this compiler."""


class DeviceError(Error, RuntimeError):
    """The device, or its emulator, cannot do what was asked."""


class KernelError(Error, RuntimeError):
    """A kernel met data that eager refuses too, such as a zero integer divisor."""


class KernelIndexError(KernelError, IndexError):
    """A kernel met an index out of range. Eager raises IndexError or RuntimeError, by op, so this is both."""


class AllocationError(Error, MemoryError, RuntimeError):
    """There is no memory for a region's intermediates."""
