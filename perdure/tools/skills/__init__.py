"""Agent Skills: folders of instructions that a model loads when it needs them."""

from perdure.tools.skills.toolset import Skills

__all__ = ["Skills"]
