"""Users' text in a figure: never parsed as markup, in an installed font, and shortened to a width in points."""

from functools import lru_cache
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.font_manager import FontProperties, fontManager
from matplotlib.ft2font import FT2Font
from matplotlib.textpath import text_to_path

TEXT_COLOR, MUTED_COLOR, ALERT_COLOR = "#1f2937", "#596373", "#c83723"
_DEFAULT_FAMILY = "DejaVu Sans"  # bundled with Matplotlib
_MAX_TEXT_LENGTH = 200


def get_text_style(text: str, size: float, color: str = TEXT_COLOR, *, bold: bool = False) -> dict[str, Any]:
    """Keyword arguments for the Matplotlib `Text` that shows `text`."""
    families = _find_font_families(text) or [_DEFAULT_FAMILY]
    font = FontProperties(family=families, weight="bold" if bold else "normal", size=size)
    return {"fontproperties": font, "color": color, "parse_math": False, "usetex": False}


@lru_cache(maxsize=4096)
def measure_text(text: str, size: float) -> float:
    font = get_text_style(text, size)["fontproperties"]
    return text_to_path.get_text_width_height_descent(text, font, ismath=False)[0]


def shorten_text(text: str, size: float, max_width: float) -> str:
    """Elide the middle, because long names often share a prefix."""
    shortened, length = text, len(text)
    while length > 1 and (width := measure_text(shortened, size)) > max_width:
        length = min(length - 1, int(length * max_width / width))
        suffix_length = length // 3
        shortened = f"{text[: length - suffix_length]}…{text[len(text) - suffix_length :]}"
    return shortened


def format_class_name(name: str, label: int) -> str:
    """`name` on one line, or "#<label>" if it is blank or has a character that no installed font has."""
    name = " ".join(name.split())[:_MAX_TEXT_LENGTH]
    return name if name and _find_font_families(name) else f"#{label}"


def _find_font_families(text: str) -> list[str]:
    """The default family and the fallbacks that `text` needs; empty if no font has one of its characters."""
    families = dict.fromkeys([_DEFAULT_FAMILY, *(_find_font_family(char) for char in text if not char.isascii())])
    return [] if "" in families else list(families)


@lru_cache(maxsize=4096)
def _find_font_family(character: str) -> str:
    # The other bundled fonts are for math, or show a placeholder for every character.
    bundled = matplotlib.get_data_path()
    fonts = [font for font in fontManager.ttflist if font.name == _DEFAULT_FAMILY or bundled not in font.fname]
    for font in sorted(fonts, key=lambda font: (font.name != _DEFAULT_FAMILY, font.weight != 400, font.fname)):
        if Path(font.fname).exists() and FT2Font(font.fname).get_char_index(ord(character)):
            return font.name
    return ""
