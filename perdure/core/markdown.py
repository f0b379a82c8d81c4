"""Untrusted text inside Markdown, where it stays text."""

import re

from perdure.core.text import visible


def code(text: str) -> str:
    """Inline code, on one line."""
    ticks = _fence(text, 1)
    pad = " " if len(ticks) > 1 or not text else ""
    return f"{ticks}{pad}{visible(text)}{pad}{ticks}"


def label(text: str) -> str:
    """A name as it is if Markdown would leave it alone, and otherwise as code."""
    return text if re.fullmatch(r"[A-Za-z0-9]+([-_./:][A-Za-z0-9]+)*", text) else code(text)


def code_block(text: str) -> str:
    ticks = _fence(text, 3)
    return "\n".join([ticks, visible(text, keep="\n"), ticks])


def _fence(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])
