"""The errors that distrec reports as one message, without a traceback."""


class DistrecError(Exception):
    """The base class of errors with a self-contained, user-facing message."""

    exit_code = 1

    def __str__(self) -> str:
        # A message may quote values from an input file.
        return escape_control_characters(super().__str__())


class InputError(DistrecError):
    """Invalid input or settings. The message names the file, the location and the cause."""

    exit_code = 2


class InsufficientDataError(InputError):
    """The train, validation or test split is empty."""


class TrainingInterruptedError(DistrecError):
    """Training was interrupted by a signal, after saving a checkpoint."""


class CorruptModelError(InputError):
    """A file of a saved model is missing or does not match its checksum."""


def escape_control_characters(text: str) -> str:
    """Replace line breaks, terminal escapes and other unprintable characters with their Python escape sequences."""
    return text if text.isprintable() else "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
