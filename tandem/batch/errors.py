"""The errors of a batch job."""

from tandem_core.errors import InvalidRequest


class BatchError(Exception):
    """The job could not start or continue. Finished rows are saved, so it can be resumed."""

    def __init__(self, message: str) -> None:
        super().__init__(printable(message))


class BatchStopped(BatchError):
    """The job is valid, but the server or the disk failed. Run it again when they work."""


class NoCaption(InvalidRequest):
    """The model wrote reasoning but no answer. This fails one row, not the job."""

    code = "no_caption"


def printable(text: str) -> str:
    """Escapes terminal control codes and invalid UTF-8, both of which a file name can contain."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
