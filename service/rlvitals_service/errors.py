"""Why the sidecar can't take a request. Each message names the cause and the cure."""


class UnavailableError(Exception):
    """The sidecar can't take this now, and the same request may work later."""


class StorageError(UnavailableError):
    """The database has a fault that lasts until someone acts."""


class DiskFullError(StorageError):
    """The database can't grow."""


class DamagedDatabaseError(StorageError):
    """The database holds bytes that the sidecar did not write."""
