"""Models and adapters answer to the same field of a request, so they share one set of names."""

from django.dispatch import Signal

from tokenloft_apps.errors import ApiError

# Sent with `name` and `param` before a model takes a name. A receiver refuses it by raising ApiError,
# or returns a warning for the operator, or None.
model_name_claimed = Signal()


def name_taken(
    name: str, reason: str = "is taken: replace that adapter, or choose another", param: str = "name"
) -> ApiError:
    return ApiError(
        409, f"The name {name!r} {reason}.", param=param, code="name_taken", headers={"x-should-retry": "false"}
    )


def model_not_found(
    name: str, reason: str = "does not exist, or this key may not use it", param: str = "model"
) -> ApiError:
    return ApiError(404, f"The model {name[:200]!r} {reason}.", param=param, code="model_not_found")
