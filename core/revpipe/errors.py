"""What revpipe raises. Each message is one line that names the cause."""


class RevpipeError(Exception):
    """Base of all errors below."""


class ConfigError(RevpipeError, ValueError):
    """An argument, setting or file cannot be used."""


class StreamError(RevpipeError, RuntimeError):
    """A step was stopped because its result would have been wrong."""


class RankError(RevpipeError, RuntimeError):
    """Another rank failed or stopped answering."""

    def __init__(self, message: str, silent: tuple[int, ...] = ()) -> None:
        super().__init__(message)
        self.silent = silent


class Stopped(RevpipeError):
    """A run saved a checkpoint and ended before its last step."""


class DriftWarning(UserWarning):
    """Activations rebuilt from a float stream are far from the original ones."""
