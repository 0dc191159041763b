"""The errors that reach users. `runners.errors` recognises them in a worker's traceback by this module's name."""


class FaceworthError(Exception):
    """An error that the user can fix. Its message names the cause, and the command line prints no traceback."""


class StorageError(FaceworthError):
    """A file system operation failed, also after retries."""


class AccessDeniedError(StorageError):
    """An object store denied a request. Without the permission to list, that is also its answer for a missing key."""


class CorruptFileError(FaceworthError):
    """A file of a run fails its checksum or cannot be parsed."""


class ChangedImageError(FaceworthError):
    """An image no longer has the bytes that were labelled."""


class NewerFormatError(FaceworthError):
    """A run was written by a newer version of faceworth."""


class WeightsDownloadError(FaceworthError):
    """The default weights are neither cached nor downloadable."""


class JobCancelledError(FaceworthError):
    """Raised on a worker after the launcher has failed or was interrupted, or a newer run has started."""


class CorruptRecordError(Exception):
    """One member of an archive cannot be parsed. It becomes an `unreadable` row."""
