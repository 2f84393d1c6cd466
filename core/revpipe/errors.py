"""What revpipe raises. Each message is one line that names the cause."""

_IN_LAYER = "in layer "


class RevpipeError(Exception):
    """All of revpipe's errors derive from it.

    An error that a layer raises keeps its own class. Its traceback ends with the layer's name and the
    microbatch, and the other ranks repeat those.
    """


class ConfigError(RevpipeError, ValueError):
    """An argument, setting, file or layer cannot be used, or the ranks disagree.

    It is raised on all ranks. After a bad batch, nothing has changed.
    """


class NewerFormatError(ConfigError):
    """A file was written by a later release."""


class StreamError(RevpipeError, RuntimeError):
    """A step was stopped because its result would have been wrong.

    The cause is a NaN, values that no grid holds, or a layer that differs when it is rerun. It is raised on
    all ranks. `.grad` is cleared, the buffers are as they were before the step, and the pipeline can go on.
    """


class RankError(RevpipeError, RuntimeError):
    """Another rank raised an error, died or stopped answering. The message names that rank.

    The pipeline is closed, so restart from a checkpoint. If that rank was stopped in the midst of a step by
    a ConfigError or a StreamError, this error is of that class too.
    """

    def __init__(self, message: str, silent: tuple[int, ...] = ()) -> None:
        super().__init__(message)
        self.silent = silent


class RankConfigError(RankError, ConfigError):
    """Another rank met a ConfigError in the midst of a step."""


class RankStreamError(RankError, StreamError):
    """Another rank met a StreamError in the midst of a step."""


class Stopped(RevpipeError):
    """A run saved a checkpoint and ended before its last step."""


class RevpipeWarning(UserWarning):
    """The work goes on, but not quite as expected. All of revpipe's warnings derive from it.

    It is given if the fused kernels do not run, which only costs time. It is also given if a resumed run
    cannot repeat its microbatches, which changes the rounding, and if `weights` lacks a head or has tensors
    to spare, which is handled as `from_pretrained` does.
    """


class DriftWarning(RevpipeWarning):
    """Activations rebuilt from a float stream of 32 bits or fewer are over 1% from the original ones."""


class PrecisionWarning(RevpipeWarning):
    """An exact stream's values are so small that a fixed `fraction_bits` rounds them by over 0.1%."""


def note_layer(error: BaseException, name: str) -> None:
    """Say in its traceback in which layer it was raised. The innermost layer that says so counts."""
    if not any(note.startswith(_IN_LAYER) for note in getattr(error, "__notes__", ())):
        error.add_note(f"{_IN_LAYER}{name}")


def described(error: BaseException) -> str:
    """Return its class, its message and its notes, as another rank should report them."""
    notes = getattr(error, "__notes__", ())
    return f"{type(error).__name__}: {error}" + (f" ({', '.join(notes)})" if notes else "")


def is_out_of_memory(error: BaseException) -> bool:
    """Say whether it reports a lack of memory. Another rank's error arrives as text, so the text decides."""
    signs = ("MemoryError", "can't allocate memory", "out of memory", "bad_alloc", "Failed to CUDA calloc")
    return any(sign in f"{type(error).__name__}: {error}" for sign in signs)
