"""Image files, each in a folder that is named after its class."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import IO, Any

import numpy as np
from PIL import ExifTags, Image, ImageOps

from tff_jax.data._dataset import Piece
from tff_jax.data.readers.base import Options, Source


def pixels(file: IO[bytes]) -> np.ndarray | None:
    """As stored. None if it is no image."""
    try:
        with Image.open(file) as image:
            return np.asarray(image.convert("RGB") if image.mode == "P" else image)
    except OSError:
        return None


def in_colour(stored: Image.Image) -> Image.Image:
    """Upright, in 8 bits."""
    image = ImageOps.exif_transpose(stored)
    if image.mode.startswith("I;16"):
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return image.convert("RGBA").convert("RGB")


def pieces_of_all(sources: Sequence[Source], options: Options) -> Iterator[Piece]:
    """If any has colours, all get them."""
    forms = list(map(_form, sources))
    has_colours = options.known.has_colours
    if has_colours is None:
        options.known.has_colours = has_colours = any(colours for _, colours in forms)
    for source, (size, _) in zip(sources, forms):
        if size != forms[0][0] and not options.is_raw:
            raise ValueError(
                f"{source.name} is {size[0]} by {size[1]} pixels, and {sources[0].name} is "
                f"{forms[0][0][0]} by {forms[0][0][1]}. Resize the images to one size."
            )
        names = {"file": str(source.name), **source.constants}
        features: dict[str, Any] = {"image": _upright(source, has_colours)[None]}
        if options.is_raw:  # Now that it is known to be whole.
            features["image"] = [source.path.read_bytes()]
        yield Piece(features | {name: [x] for name, x in names.items()}, [source.client])


@contextlib.contextmanager
def _opened(source: Source) -> Iterator[Image.Image]:
    with open(source.path, "rb") as file:
        try:
            with Image.open(file) as image:
                yield image
        except (OSError, SyntaxError, Image.DecompressionBombError) as error:
            raise ValueError(f"{source.name} is damaged ({error}). Replace or remove it.") from None


def _form(source: Source) -> tuple[tuple[int, int], bool]:
    with _opened(source) as image:
        is_turned = image.getexif().get(ExifTags.Base.Orientation, 1) > 4
        size = (image.height, image.width) if is_turned else image.size
        return size, Image.getmodebase(image.mode) != "L"


def _upright(source: Source, has_colours: bool) -> np.ndarray:
    with _opened(source) as stored:
        image = ImageOps.exif_transpose(stored)
        if image.mode.startswith(("I", "F")) and not has_colours:  # It has over 8 bits.
            return np.asarray(image)
        return np.asarray(image.convert("RGBA").convert("RGB" if has_colours else "L"))
