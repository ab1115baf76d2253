"""Errors that a user can cause. Each message is one line that names the cause."""


class WaldoError(Exception):
    """Base class of the errors that this package raises."""


class InputError(WaldoError):
    """A mesh, image, camera or result file cannot be used."""


class ConfigError(WaldoError):
    """A setting is unknown or out of range."""


class ModelError(WaldoError):
    """A pretrained model cannot be loaded."""


def first_line(error: BaseException) -> str:
    """Return the first line of `error`'s message, or its type name if the message is empty."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
