"""Images of any size and colour mode, which are decoded only once it is known that a client holds them."""

import hashlib
import io
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from rayfl.core.errors import InputError

Size = tuple[int, int]  # height, width
# A sweep builds the same federation again and again, so the last decoding is kept.
_last: dict[bytes, NDArray[np.uint8]] = {}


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
    """Stretches the last two axes, one at a time: the lines of all images are one tall image to Pillow."""
    for length in reversed(size):
        if x.shape[-1] != length:
            lines = Image.fromarray(x.reshape(-1, x.shape[-1]))
            lines = lines.resize((length, lines.height), Image.Resampling.BILINEAR)
            x = np.asarray(lines).reshape(*x.shape[:-1], length)
        x = x.swapaxes(-1, -2)
    return np.ascontiguousarray(x)


def decode(x: NDArray[Any], size: Size | None) -> NDArray[Any]:
    """The inputs as one array of numbers. Grey images among coloured ones are repeated to three channels."""
    if not are_pictures(x):
        if size and x.ndim != 4:
            raise InputError(f"data.resize needs images, but a sample has shape {x.shape[1:]}")
        return resize(x, size) if size else x
    if (key := _digest(x, size)) not in _last:
        _last.clear()
        _last[key] = _stack(x, size)
        _last[key].flags.writeable = False
    return _last[key]


def _digest(x: NDArray[Any], size: Size | None) -> bytes:
    digest = hashlib.sha256(str(size).encode())
    for picture in x:
        content = picture.content
        if isinstance(content, Path):
            try:
                status = content.stat()
            except OSError as error:
                raise InputError(f"the image {content} cannot be read: {error.strerror}") from error
            content = repr((content, status.st_size, status.st_mtime_ns)).encode()
        elif isinstance(content, np.ndarray):
            content = str(content.shape).encode() + content.tobytes()
        digest.update(len(content).to_bytes(8) + content)
    return digest.digest()


def _stack(x: NDArray[Any], size: Size | None) -> NDArray[np.uint8]:
    result = _room(len(x), _pixels(x[0], size).shape)
    for row, picture in enumerate(x):
        pixels = _pixels(picture, size)
        if pixels.shape[1:] != result.shape[2:]:
            raise InputError(
                f"{picture} has {pixels.shape[1]}x{pixels.shape[2]} pixels, but {x[0]} has "
                f"{result.shape[2]}x{result.shape[3]}. Give all one size, as in data.resize: 32"
            )
        if len(pixels) not in (1, result.shape[1]):
            if result.shape[1] != 1:
                raise InputError(f"{picture} has {len(pixels)} channels, but others have {result.shape[1]}")
            grey, result = result, _room(len(x), pixels.shape)
            result[:row] = grey[:row]
        result[row] = pixels
    return result


def _room(images: int, shape: tuple[int, ...]) -> NDArray[np.uint8]:
    try:
        return np.empty((images, *shape), np.uint8)
    except MemoryError:
        raise InputError(
            f"{images:,} images of shape {shape} do not fit in memory. Set data.resize or data.subsample."
        ) from None


def _pixels(picture: Picture, size: Size | None) -> NDArray[np.uint8]:
    content = picture.content
    if isinstance(content, np.ndarray):
        return resize(content, size) if size else content
    try:
        with Image.open(io.BytesIO(content) if isinstance(content, bytes) else content) as opened:
            image = _grey_or_rgb(ImageOps.exif_transpose(opened) if "exif" in opened.info else opened)
            pixels = np.asarray(image.resize(size[::-1], Image.Resampling.BILINEAR) if size else image)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        reason = "its format is unknown" if isinstance(error, UnidentifiedImageError) else error
        raise InputError(f"{picture} cannot be read as an image: {reason}") from error
    return np.atleast_3d(pixels).transpose(2, 0, 1)


def _grey_or_rgb(image: Image.Image) -> Image.Image:
    # Pillow's own conversion clips deep pixels, and shows whatever lies under transparent ones.
    if image.mode == "F":
        raise ValueError("its pixels are floating-point numbers; save such images in an NPZ file")
    if image.mode.startswith("I"):
        return Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)
