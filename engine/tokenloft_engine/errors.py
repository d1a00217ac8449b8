"""What the engine raises. Every message is meant for the person who can fix the cause."""


class ModelError(ValueError):
    """A model cannot be found, understood or loaded."""


class OutOfRoomError(ModelError):
    """A model does not fit in the memory that is free now."""

    missing_bytes: int | None = None  # how much more would have to be free, where that is known


class AdapterError(ValueError):
    """An adapter's files are malformed, do not fit the base model, or use something that is not supported."""


class RequestError(ValueError):
    """A request cannot be served as it is. `param` names the field at fault."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class ContextLengthError(RequestError):
    """The prompt and the tokens asked for do not fit the model's context."""


class EngineStoppedError(RuntimeError):
    """The engine's thread has ended, so nothing more can be served."""
