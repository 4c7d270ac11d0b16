"""Why a job was refused or stopped, or a row that the server answered has failed."""

from tandem_core.errors import InvalidRequest


class BatchError(Exception):
    """The job could not start or go on. What it has finished is saved, and it can be resumed."""

    def __init__(self, message: str) -> None:
        super().__init__(printable(message))


class BatchStopped(BatchError):
    """Nothing is wrong with the job itself. Run it again once its server or disk is well."""


class NoCaption(InvalidRequest):
    """The model only thought."""

    @property
    def code(self) -> str:
        return "no_caption"


def printable(text: str) -> str:
    """A file's name can hold a terminal's escape codes, or bytes that are not UTF-8."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
