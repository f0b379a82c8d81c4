"""Untrusted text inside Markdown, where it stays text."""

import re

from perdure.core.text import clip, visible


def code(text: str) -> str:
    """Inline code, on one line."""
    ticks = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    pad = " " if len(ticks) > 1 or not text else ""
    return f"{ticks}{pad}{visible(text)}{pad}{ticks}"


def excerpt(text: str) -> str:
    """Inline code that is short enough for one of Temporal's summaries."""
    return code(clip(visible(text[:200]), 80))


def label(text: str) -> str:
    """A name as it is if Markdown would leave it alone, and otherwise as code."""
    return text if re.fullmatch(r"[A-Za-z0-9]+([-_./:][A-Za-z0-9]+)*", text) else excerpt(text)
