"""The errors that Surefoot raises. Each names the path, the cause and the remedy."""


class SurefootError(Exception):
    """The base of Surefoot's own errors."""


class PathError(SurefootError, OSError):
    """A path cannot be used, or what is there cannot be read just now."""


class SaveError(SurefootError, OSError):
    """A save did not commit. Earlier checkpoints are untouched."""


class DamagedError(SurefootError, ValueError):
    """A file is missing or short, or fails its checksum."""


class MismatchError(SurefootError, ValueError):
    """What was saved does not fit what it is being loaded into. Nothing was assigned."""


class NotFoundError(SurefootError, FileNotFoundError):
    """There is nothing to read at a path."""
