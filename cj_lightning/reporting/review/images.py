"""Conversion of image files and arrays to thumbnails, which hold pixels and no metadata."""

import base64
import io
import math
import warnings

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from cj_lightning.utilities.filesystem import PathLike, get_suffix

THUMBNAIL_SIZE = 256  # pixels on the longer side
_IMAGENET_MEAN, _IMAGENET_STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
_RANGE_TOLERANCE = 0.02  # resizing and float16 slightly exceed a value range
_MAX_CHANNEL_COUNT = 4


def is_image_array(values: np.ndarray) -> bool:
    """Whether `values` has at least two axes or is a flattened square of at least 8×8. Token ids are neither."""
    if values.dtype.kind not in "biuf" or not values.size or (values.dtype.kind == "i" and values.squeeze().ndim < 2):
        return False
    return values.ndim > 1 or (values.size >= 64 and math.isqrt(values.size) ** 2 == values.size)


def is_image_path(text: str) -> bool:
    return "\n" not in text and get_suffix(text) in Image.registered_extensions()


def read_image(path: PathLike) -> Image.Image:
    """Return a thumbnail of the file. Pillow refuses more than twice `Image.MAX_IMAGE_PIXELS` before decoding."""
    with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning), Image.open(path) as image:
        image.draft(None, (THUMBNAIL_SIZE, THUMBNAIL_SIZE))  # decodes a JPEG at a reduced scale
        return create_thumbnail(image)


def create_thumbnail(
    source: Image.Image | np.ndarray, relative_depth: float = 0.5, *, applies_exif: bool = True
) -> Image.Image:
    """Convert an image (channels first or last), or a volume's slice at `relative_depth` in [0, 1)."""
    if isinstance(source, Image.Image) and applies_exif:
        source = ImageOps.exif_transpose(source)
    if isinstance(source, Image.Image) and source.mode not in ("I", "I;16", "F"):
        image = source.convert("L" if source.mode in ("1", "L") else "RGB")
    else:
        image = Image.fromarray(_convert_to_uint8(_select_plane(np.asarray(source), relative_depth)))
    image.thumbnail((THUMBNAIL_SIZE, THUMBNAIL_SIZE), Image.Resampling.BILINEAR)
    image.info = {}  # Pillow would save its comment and ICC profile
    return image


def _select_plane(values: np.ndarray, relative_depth: float) -> np.ndarray:
    """Return an array of shape (H, W) or (H, W, 3)."""
    if values.ndim == 1:
        return values.reshape(math.isqrt(values.size), -1)
    while values.ndim > 3:  # the first channel of a volume, or the first frame of a video
        values = values[0]
    if values.ndim == 2:
        return values
    if values.shape[0] <= _MAX_CHANNEL_COUNT:
        values = values.transpose(1, 2, 0)
    elif values.shape[-1] > _MAX_CHANNEL_COUNT:
        return values[int(relative_depth * len(values))]
    return values[..., :3] if values.shape[-1] >= 3 else values[..., 0]


def _convert_to_uint8(plane: np.ndarray) -> NDArray[np.uint8]:
    """Invert a [0, 1], [-1, 1] or ImageNet normalization; min-max scale any other range."""
    if plane.dtype == np.uint8 and plane.max() > 1:
        return np.ascontiguousarray(plane)
    values: np.ndarray = np.nan_to_num(plane.astype(np.float32), posinf=0, neginf=0)
    minimum, maximum = float(values.min()), float(values.max())
    if _is_in_unit_range(np.abs(values)):
        values = values if minimum >= -_RANGE_TOLERANCE else (values + 1) / 2
    elif values.ndim == 3 and minimum < 0 and _is_in_unit_range(restored := values * _IMAGENET_STD + _IMAGENET_MEAN):
        values = restored
    else:
        values = (values - minimum) / (maximum - minimum or 1)
    return (values.clip(0, 1) * 255 + 0.5).astype(np.uint8)


def _is_in_unit_range(values: np.ndarray) -> bool:
    return bool(values.min() >= -_RANGE_TOLERANCE and values.max() <= 1 + _RANGE_TOLERANCE)


def encode_data_uri(image: Image.Image, max_size: int) -> str:
    """Use PNG for images that are small or have few colors, and JPEG otherwise."""
    if max(image.size) > max_size:
        image = image.copy()
        image.thumbnail((max_size, max_size), Image.Resampling.BILINEAR)
    image_format = "png" if max(image.size) <= 64 or image.getcolors(24) else "jpeg"
    buffer = io.BytesIO()
    image.save(buffer, image_format, quality=75, compress_level=1)
    return f"data:image/{image_format};base64,{base64.b64encode(buffer.getvalue()).decode()}"
