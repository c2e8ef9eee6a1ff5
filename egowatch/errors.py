"""Errors whose message is meant for the user."""


class EgowatchError(Exception):
    """An error in the input, the settings or the environment. Commands print it and exit 1."""


class InfrastructureError(EgowatchError):
    """The store, the graph or the broker failed, independently of the operation's input."""


class FencedError(InfrastructureError):
    """Another worker holds the lease for, or has already made, the change being committed."""


class UnavailableError(InfrastructureError):
    """A server is unreachable, or a disk is full. Committed data is intact."""


class MissingFileError(InfrastructureError):
    """A listed file does not exist: compaction replaced it after the listing, or it is lost."""


class CorruptFileError(InfrastructureError):
    """A file is truncated or fails its checksum."""
