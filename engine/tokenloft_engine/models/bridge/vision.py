"""Images, through a model's own processor and vision tower."""

import hashlib
import io
import logging
import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image, ImageOps
from torch import Tensor

from tokenloft_engine.errors import RequestError
from tokenloft_engine.images import PromptImage
from tokenloft_engine.models.bridge.decoder import BridgedDecoder
from tokenloft_engine.models.bridge.step import BridgeStep, running

logger = logging.getLogger(__name__)

FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
MAX_PIXELS = 50_000_000
# The load-time self-check runs no image, so these are the types that the tests compare with transformers.
# True: the tokens of an image all attend to each other.
MODEL_TYPES = {
    "gemma3": True,
    "idefics3": False,
    "llava": False,
    "qwen2_vl": False,
    "qwen2_5_vl": False,
    "qwen3_vl": False,
    "qwen3_vl_moe": False,
    "qwen3_5": False,
    "qwen3_5_moe": False,
}


@dataclass(frozen=True)
class ProcessedImage:
    text: str  # what takes its placeholder's place in a prompt
    tokens: int  # how many of that text's tokens stand for features
    run: PromptImage  # as it would be at position 0


class _ReachedTextError(Exception):
    """Ends a pass once the model has made its language model's inputs."""

    def __init__(self, options: dict[str, Any]) -> None:
        self.options = options


class Vision:
    """Any thread may use it. A processed image holds only its file, from which its pixels are made when needed."""

    def __init__(self, model: BridgedDecoder, processor: Any) -> None:
        self._model, self._backend, self._processor = model.pretrained, model.backend, processor
        self._placeholder: str = str(processor.image_token)
        self._token: int = self._model.config.image_token_id
        self._bidirectional = MODEL_TYPES[self._model.config.model_type]
        self._one_at_a_time = threading.Lock()  # a processor changes its tokenizer's settings at each call
        self.chat_template: str | None = processor.chat_template
        self.longest_bidirectional: int = processor.image_seq_length if self._bidirectional else 0

    @classmethod
    def load(cls, model: BridgedDecoder, folder: Path) -> "Vision | None":
        config = model.pretrained.config
        if getattr(config, "vision_config", None) is None:
            return None
        try:
            if config.model_type not in MODEL_TYPES:
                raise ValueError(f"images are supported for {', '.join(MODEL_TYPES)}, and not for {config.model_type}")
            return cls(model, _processor_class(config).from_pretrained(folder, trust_remote_code=False))
        except Exception as error:  # a processor's files can be missing or wrong in many ways
            logger.warning("This model is served for text only: %s", error)
            return None

    def process(self, data: bytes) -> ProcessedImage:
        """`data` is an image file. Raises RequestError if it cannot be used."""
        text, inputs = self._inputs(data)
        places = (inputs["input_ids"][0] == self._token).nonzero().flatten().tolist()
        run, positions = slice(places[0], places[-1] + 1), None
        if rope_index := getattr(self._model.base_model, "get_rope_index", None):
            wanted = {name: inputs[name] for name in ("image_grid_thw", "mm_token_type_ids") if name in inputs}
            positions = rope_index(inputs["input_ids"], **wanted)[0][:, 0, run] - run.start
        digest, encode = hashlib.sha256(data).hexdigest(), partial(self._encode, data, run)
        return ProcessedImage(
            text, len(places), PromptImage(digest, 0, run.stop - run.start, self._bidirectional, encode, positions)
        )

    def expand(self, prompt: str, images: Sequence[ProcessedImage]) -> str:
        """Replaces the placeholders that the chat template wrote."""
        first, *others = prompt.split(self._placeholder)
        if len(others) != len(images):
            raise RequestError(f"The chat template placed {len(others)} of the {len(images)} images.", "messages")
        return first + "".join(image.text + text for image, text in zip(images, others, strict=True))

    def locate(self, prompt: Sequence[int], images: Sequence[ProcessedImage]) -> tuple[PromptImage, ...]:
        """Finds the images in the tokens of an expanded prompt."""
        places = [at for at, token in enumerate(prompt) if token == self._token]
        if len(places) != sum(image.tokens for image in images):
            raise RequestError("A prompt cannot be truncated inside its images.", "truncate_prompt_tokens")
        located, seen = [], 0
        for image in images:
            located.append(replace(image.run, start=places[seen], end=places[seen] + image.run.end))
            seen += image.tokens
        return tuple(located)

    def _inputs(self, data: bytes) -> tuple[str, dict[str, Tensor]]:
        with self._one_at_a_time:
            picture = _decode(data)
            try:
                inputs = self._processor(
                    images=[[picture]],
                    text=[self._placeholder],
                    return_tensors="pt",
                    return_text_replacement_offsets=True,
                )
            except ValueError as error:
                raise RequestError(f"The model's processor refused an image: {error}", "messages") from None
        (replaced,) = inputs.pop("text_replacement_offsets")[0]
        return replaced["replacement"], dict(inputs)

    @torch.inference_mode()
    def _encode(self, data: bytes, run: slice) -> Tensor:
        def stop(options: dict[str, Any]) -> None:
            raise _ReachedTextError(options)

        device, dtype = self._backend.device, self._backend.dtype
        inputs = {
            name: each.to(device, dtype if each.is_floating_point() else None)
            for name, each in self._inputs(data)[1].items()
        }
        try:
            with running(BridgeStep(before_text=stop)):
                self._model(**inputs, use_cache=False)
        except _ReachedTextError as reached:
            layers = [reached.options["inputs_embeds"][0, run], *(reached.options.get("deepstack_visual_embeds") or ())]
            return torch.stack(layers, dim=1).cpu()
        raise RuntimeError("The model never called its language model.")


def _processor_class(config: Any) -> Any:
    """The model's own, without the part for videos, which needs torchvision."""
    whole: Any = transformers.PROCESSOR_MAPPING[type(config)]
    parts = [name for name in whole.get_attributes() if name != "video_processor"]
    return type(whole.__name__, (whole,), {"get_attributes": classmethod(lambda cls: parts)})


def _decode(data: bytes) -> Image.Image:
    """As a viewer shows it: turned as its camera noted, and with white behind what is transparent."""
    try:
        picture = Image.open(io.BytesIO(data), formats=FORMATS)
        if picture.width * picture.height > MAX_PIXELS:  # known from the header, before any pixel is decoded
            raise Image.DecompressionBombError
        upright = ImageOps.exif_transpose(picture)
        if upright.mode.startswith("I"):  # 16-bit grey, which a plain conversion would clip to white
            upright = upright.point(lambda value: value / 257)
        if upright.has_transparency_data:
            upright = Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright.convert("RGBA"))
        return upright.convert("RGB")
    except Image.DecompressionBombError:
        raise RequestError(f"An image may have at most {MAX_PIXELS:,} pixels.", "messages") from None
    except (OSError, ValueError, SyntaxError):
        raise RequestError(f"An image is damaged, or is not one of {', '.join(FORMATS)}.", "messages") from None
