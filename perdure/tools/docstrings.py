"""Descriptions of a tool and its parameters, from a Google, NumPy or Sphinx docstring."""

from typing import Literal

_STYLES: tuple[Literal["google", "numpy", "sphinx"], ...] = ("google", "numpy", "sphinx")


def read_docstring(text: str) -> tuple[str, dict[str, str]]:
    """The prose of a docstring, and what it says of each parameter."""
    if "\n" not in text:
        return text, {}
    import griffe  # slow to import, and a single line does not need it

    for style in _STYLES:
        sections = griffe.Docstring(text).parse(style, warnings=False)
        notes = {
            parameter.name: parameter.description
            for section in sections
            if isinstance(section, griffe.DocstringSectionParameters)
            for parameter in section.value
        }
        if notes:
            prose = (s.value for s in sections if isinstance(s, griffe.DocstringSectionText))
            return "\n\n".join(prose).strip(), notes
    return text, {}
