"""Agent Skills: folders of instructions that a model loads when it needs them."""

from perdure.toolsets.skills.toolset import Skills

__all__ = ["Skills"]
