"""An image in a prompt, as plain data."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class PromptImage:
    """A run of a prompt's tokens that stands for an image. Markers between its tiles may be part of the run."""

    digest: str  # of the image's content
    start: int
    end: int
    bidirectional: bool  # its tokens all attend to each other, so one step must compute them all
    # Runs the vision tower, off the engine's thread. It gives [tokens, layers that take features, width].
    encode: Callable[[], "Tensor"] = field(compare=False, repr=False)
    # [axes, tokens], counted from the run's start, for a model whose positions have a height and a width too.
    positions: "Tensor | None" = field(default=None, compare=False, repr=False)
