"""Reads image files, each in a folder that is named after its class."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import IO, Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps

from tff_jax.data._dataset import Piece
from tff_jax.data.readers.base import Options, Source


class _Form(NamedTuple):
    """What an image's header says."""

    size: tuple[int, int]  # Its width and height, once it is upright.
    has_colours: bool


def pixels(file: IO[bytes]) -> np.ndarray | None:
    """Returns an image's pixels as they are stored, or `None` if the file is no image."""
    try:
        with Image.open(file) as image:
            return np.asarray(image.convert("RGB") if image.mode == "P" else image)
    except OSError:
        return None


def in_colour(stored: Image.Image) -> Image.Image:
    """Returns an image upright and in RGB, with 8 bits for each colour."""
    image = ImageOps.exif_transpose(stored)
    if image.mode.startswith("I;16"):
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return image.convert("RGBA").convert("RGB")


def pieces_of_all(sources: Sequence[Source], options: Options) -> Iterator[Piece]:
    """Yields each image as a piece. If any of a dataset's has colours, all get them."""
    forms = [_form(source) for source in sources]
    if options.known.has_colours is None:
        options.known.has_colours = any(form.has_colours for form in forms)
    first_width, first_height = forms[0].size
    for source, form in zip(sources, forms):
        if form.size != forms[0].size and not options.is_raw:
            width, height = form.size
            raise ValueError(
                f"{source.name} is {width} by {height} pixels, and {sources[0].name} is "
                f"{first_width} by {first_height}. Resize the images to one size."
            )
        # Even an image that stays a file is decoded, so that a damaged one is found now.
        image = _upright_pixels(source, options.known.has_colours)
        features: dict[str, Any] = {
            "image": [source.path.read_bytes()] if options.is_raw else image[None],
            "file": [str(source.name)],
            **{name: [value] for name, value in source.constants.items()},
        }
        yield Piece(features, [source.client])


@contextlib.contextmanager
def _opened(source: Source) -> Iterator[Image.Image]:
    with open(source.path, "rb") as file:
        try:
            with Image.open(file) as image:
                yield image
        except (OSError, SyntaxError, Image.DecompressionBombError) as error:
            raise ValueError(f"{source.name} is damaged ({error}). Replace or remove it.") from None


def _form(source: Source) -> _Form:
    with _opened(source) as image:
        is_turned = image.getexif().get(ExifTags.Base.Orientation, 1) > 4  # By a quarter.
        size = (image.height, image.width) if is_turned else image.size
        return _Form(size, has_colours=Image.getmodebase(image.mode) != "L")


def _upright_pixels(source: Source, has_colours: bool) -> np.ndarray:
    with _opened(source) as stored:
        image = ImageOps.exif_transpose(stored)
        if image.mode.startswith(("I", "F")) and not has_colours:  # It has over 8 bits.
            return np.asarray(image)
        return np.asarray(image.convert("RGBA").convert("RGB" if has_colours else "L"))
