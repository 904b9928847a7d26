"""Errors that are meant to be read by a user, and are shown without a traceback."""

SHUTTING_DOWN = "the server is shutting down"


class SetupError(Exception):
    """The model, the settings or the machine keep Baton from starting."""


class RequestError(Exception):
    """A request cannot be served. `status` is the HTTP status that says why."""

    def __init__(
        self,
        message: str,
        *,
        param: str | None = None,
        status: int = 400,
        code: str | None = None,
        retry_after: int = 1,
    ) -> None:
        super().__init__(message)
        self.param = param
        self.status = status
        self.code = code
        self.retry_after = retry_after  # in seconds, for a 429 or a 503
