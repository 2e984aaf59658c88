"""Errors a user can act on. Each message is one line that names the cause and the remedy."""


class EigenfoldError(Exception):
    """Base of every error that eigenfold raises on purpose."""


class InputError(EigenfoldError, ValueError):
    """The data or a setting cannot be used."""


class ResourceError(EigenfoldError):
    """The memory, disk or cluster cannot do the job."""


class ConvergenceError(EigenfoldError):
    """The neighbour search or the eigensolver did not reach its target."""


class StoreError(EigenfoldError):
    """A store or scratch location is unreachable, or does not hold what was asked for."""


class MissingError(StoreError):
    """A stored object or a version does not exist."""


class DamagedError(StoreError):
    """Stored data does not match its manifest."""
