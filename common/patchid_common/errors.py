"""Errors that are reported to users. Programs and tests match on the type or the `code`."""


class PatchIDError(Exception):
    """An error that the user can correct.

    Args:
        message: One line that names the argument, its value, the limit and the remedy.
        code: A stable identifier in kebab case, such as `store-corrupt`.
    """

    def __init__(self, message: str, *, code: str = "error") -> None:
        super().__init__(message)
        self.code = code


class RequestRejectedError(PatchIDError):
    """A site rejected a request.

    The message is sent to the server, so it must not contain a path, a cardholder id or a value
    that depends on the site's data.
    """


class DataDependentError(RequestRejectedError):
    """A rejection whose occurrence depends on the site's data, and so leaks information."""


class CommunicationRoundError(PatchIDError):
    """A communication round failed. The completed rounds remain valid, so training can resume.

    Attributes:
        code: The site's own error code if a site rejected the request.
    """
