"""Images of any size and colour mode. Only the images that some client holds are decoded."""

import hashlib
import io
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import multimode
from typing import Any

import numpy as np
import PIL
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from rayfl.core.errors import InputError
from rayfl.data import cache, unread
from rayfl.data.cache import PendingSamples, SamplesLayout
from rayfl.data.limits import require_memory
from rayfl.data.unread import UnreadArray

Size = tuple[int, int]  # height, width
Decoded = tuple[NDArray[Any], list[str]]  # the images and the notices
IMAGE_SUFFIXES = tuple(".jpg .jpeg .jfif .png .bmp .gif .tif .tiff .webp .ppm .pgm .pbm".split())  # noqa: SIM905
_LUMA = np.array([0.299, 0.587, 0.114])
_PIXEL = np.dtype(np.uint8)
LEAST_CACHED_BYTES = 2**23  # lower than for arrays, since decoding is slow
# A sweep builds the same federation again and again, so the last decoding of fewer bytes is kept here.
_last_decoded: dict[str, Decoded] = {}


class _MixedShapesError(Exception):
    pass


@dataclass(slots=True)
class Picture:
    content: Path | bytes | NDArray[np.uint8]  # a file, its bytes, or pixels as (channels, height, width)
    origin: str = ""
    row: int = 0

    def __str__(self) -> str:
        return str(self.content) if isinstance(self.content, Path) else f"row {self.row} of {self.origin}"


def pictures(contents: Iterable[Any], origin: str = "") -> NDArray[Any]:
    """An array of `Picture`s, which stands in for the inputs until `decode`."""
    return np.fromiter((Picture(content, origin, row) for row, content in enumerate(contents)), object)


def are_pictures(x: NDArray[Any]) -> bool:
    return x.dtype == object and x.ndim == 1 and len(x) > 0 and isinstance(x[0], Picture)


def resize(x: NDArray[Any], size: Size) -> NDArray[Any]:
    """Resizes the last two axes, one at a time. Pillow gets the rows of all images as one tall image."""
    for length in reversed(size):
        if x.shape[-1] != length:
            lines = Image.fromarray(x.reshape(-1, x.shape[-1]))
            lines = lines.resize((length, lines.height), Image.Resampling.BILINEAR)
            x = np.asarray(lines).reshape(*x.shape[:-1], length)
        x = x.swapaxes(-1, -2)
    return np.ascontiguousarray(x)


def decode(x: NDArray[Any], size: Size | None, trained: NDArray[np.bool]) -> Decoded:
    """The inputs as one array of numbers. If images differ in shape, the `trained` ones set the shape."""
    if not are_pictures(x):
        return _decode_array(x, size), []
    if size:  # before the first image is resized to learn its shape
        require_memory(3 * math.prod(size), "data.resize: one image", "Lower it.")
    # Only if the images differ in shape does the result depend on which of them are trained on.
    same_shape_key = _digest(x, size)
    mixed_shape_key = hashlib.sha256(same_shape_key.encode() + np.packbits(trained).tobytes()).hexdigest()
    for key in (same_shape_key, mixed_shape_key):
        if known := _last_decoded.get(key) or cache.find(key):
            return known
    _last_decoded.clear()
    try:
        return _kept(same_shape_key, _stack(x, size))
    except _MixedShapesError:
        return _kept(mixed_shape_key, _to_common_shape(x, size, x[trained]))


def _decode_array(x: NDArray[Any] | UnreadArray, size: Size | None) -> NDArray[Any]:
    if size:
        if x.ndim != 4:
            raise InputError(f"data.resize needs images, but a sample has shape {x.shape[1:]}")
        require_memory(x.shape[1] * math.prod(size) * x.dtype.itemsize, "data.resize: one image", "Lower it.")
        x = UnreadArray.of(x).converted(lambda block, _: resize(block, size), f"{size} by {PIL.__version__}")
    if not isinstance(x, UnreadArray):
        return x
    what, advice = f"{len(x):,} samples of shape {x.shape[1:]}", "Set data.subsample."
    if x.nbytes < unread.LEAST_CACHED_BYTES:
        return x.samples().in_memory(what, advice)
    return (cache.find(key := x.key()) or cache.store(key, x.samples(), what, advice))[0]


def _kept(key: str, samples: PendingSamples) -> Decoded:
    count, *shape = samples.layout.shape
    what, advice = f"{count:,} images of shape {tuple(shape)}", "Set data.resize or data.subsample."
    if samples.layout.nbytes >= LEAST_CACHED_BYTES:
        return cache.store(key, samples, what, advice)
    images = samples.in_memory(what, advice)
    images.flags.writeable = False
    _last_decoded[key] = images, samples.notices
    return _last_decoded[key]


def _digest(x: NDArray[Any], size: Size | None) -> str:
    digest = hashlib.sha256(f"{size} by {PIL.__version__}".encode())
    for picture in x:
        content = picture.content
        if isinstance(content, Path):
            try:
                content = cache.file_identity(content).encode()
            except OSError as error:
                raise InputError(f"the image {content} cannot be read: {error.strerror}") from error
        elif isinstance(content, np.ndarray):
            content = str(content.shape).encode() + content.tobytes()
        digest.update(len(content).to_bytes(8) + content)
    return digest.hexdigest()


def _stack(x: NDArray[Any], size: Size | None) -> PendingSamples:
    shape = _pixels(x[0], size).shape

    def runs() -> Iterator[tuple[int, NDArray[Any]]]:
        for row, picture in enumerate(x):
            if (pixels := _pixels(picture, size)).shape != shape:
                raise _MixedShapesError
            yield row, pixels[None]

    return PendingSamples(SamplesLayout((len(x), *shape), _PIXEL), runs(), [])


def _to_common_shape(x: NDArray[Any], size: Size | None, training_images: NDArray[Any]) -> PendingSamples:
    shapes = [_shape(picture) for picture in training_images]
    notices = []
    if size is None:
        commonest = sorted(multimode((height, width) for _, height, width in shapes), key=math.prod)
        size = commonest[(len(commonest) - 1) // 2]
        if stretched := sum(_shape(picture)[1:] != size for picture in x):
            notices.append(
                f"{stretched:,} of {len(x):,} images are stretched to {size[0]}x{size[1]}, the commonest "
                "size in training. data.resize sets another."
            )
    depths = {shape[0] for shape in shapes}
    # Some programs save a grey image with three equal channels.
    is_grey = depths == {1, 3} and not any(
        np.ptp(_pixels(picture, size), axis=0).any() for picture in training_images
    )
    channels = 1 if is_grey else max(depths)

    def runs() -> Iterator[tuple[int, NDArray[Any]]]:
        converted = 0
        for row, picture in enumerate(x):
            pixels = _pixels(picture, size)
            if len(pixels) != channels:
                converted += 1
            if len(pixels) == 3 and channels == 1:
                pixels = np.tensordot(_LUMA, pixels, 1).round().astype(np.uint8)[None]
            if len(pixels) not in (1, channels):
                raise InputError(f"{picture} has {len(pixels)} channels, but others have {channels}")
            yield row, np.broadcast_to(pixels, (1, channels, *size))
        if converted:
            change = "turned grey" if channels == 1 else f"grey, and repeated to {channels} channels"
            notices.append(f"{converted:,} of {len(x):,} images are {change}.")

    return PendingSamples(SamplesLayout((len(x), channels, *size), _PIXEL), runs(), notices)


@contextmanager
def _opened(content: Path | bytes, picture: Picture) -> Iterator[Image.Image]:
    try:
        with Image.open(io.BytesIO(content) if isinstance(content, bytes) else content) as image:
            yield image
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        reason = "its format is unknown" if isinstance(error, UnidentifiedImageError) else error
        raise InputError(f"{picture} cannot be read as an image: {reason}") from error


def _shape(picture: Picture) -> tuple[int, ...]:
    """Channels, height and width, from the file's header alone."""
    if isinstance(picture.content, np.ndarray):
        return picture.content.shape
    with _opened(picture.content, picture) as image:
        is_turned = "exif" in image.info and image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        channels = 1 if _is_grey(image) else 3
        width, height = image.size
        return (channels, width, height) if is_turned else (channels, height, width)


def _pixels(picture: Picture, size: Size | None) -> NDArray[np.uint8]:
    if isinstance(picture.content, np.ndarray):
        return resize(picture.content, size) if size else picture.content
    with _opened(picture.content, picture) as image:
        return pixels_of(image, size)


def pixels_of(image: Image.Image, size: Size | None = None) -> NDArray[np.uint8]:
    image = _grey_or_rgb(ImageOps.exif_transpose(image) if "exif" in image.info else image)
    pixels = np.asarray(image.resize(size[::-1], Image.Resampling.BILINEAR) if size else image)
    return np.atleast_3d(pixels).transpose(2, 0, 1)


def _is_grey(image: Image.Image) -> bool:
    return image.mode in ("1", "L", "LA") or image.mode.startswith("I")


def _grey_or_rgb(image: Image.Image) -> Image.Image:
    # Pillow's own conversion clips 16-bit pixels, and shows the colour under transparent pixels.
    if image.mode == "F":
        raise ValueError("its pixels are floating-point numbers; save such images in an NPZ file")
    if image.mode.startswith("I"):
        return Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    mode = "L" if _is_grey(image) else "RGB"
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)
