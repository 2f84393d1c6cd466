"""What revpipe raises. Each message is one line that names the cause."""

_IN_LAYER = "in layer "


class RevpipeError(Exception):
    """All errors below derive from it."""


class ConfigError(RevpipeError, ValueError):
    """An argument, setting or file cannot be used."""


class NewerFormatError(ConfigError):
    """A file was written by a later release."""


class StreamError(RevpipeError, RuntimeError):
    """A step was stopped because its result would have been wrong."""


class RankError(RevpipeError, RuntimeError):
    """Another rank failed or stopped answering."""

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
    """A result may not be what the plain model would give. The warnings below derive from it."""


class DriftWarning(RevpipeWarning):
    """Activations rebuilt from a float stream are far from the original ones."""


class PrecisionWarning(RevpipeWarning):
    """An exact stream's values are too small for its grid."""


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
