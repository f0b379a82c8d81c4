"""The toolset through which a model sees its skills, and loads them."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import Annotated

from pydantic import Field

from perdure import (
    ConfigurationError,
    DataBlock,
    FunctionTool,
    InputRefused,
    ReplyContext,
    Tool,
    ToolContext,
    ToolError,
    Toolset,
)
from perdure.extending import clip, log, scrub
from perdure.toolsets.skills.skill_files import BrokenSkill, Skill, find_skill_files, read_skill
from perdure.toolsets.workspace.globs import Glob
from perdure.toolsets.workspace.paths import Workspace
from perdure.toolsets.workspace.reading import read
from perdure.toolsets.workspace.refusals import as_refusals

_FILES_LISTED, _ENTRIES_SEEN = 100, 5000
_INTRODUCTION = (
    "You have skills, which are instructions for particular tasks. When a task fits the "
    "description of one, call load_skill with its name before you begin, and do as it says."
)


class Skills(Toolset):
    """The skills in some directories. Their names and descriptions are read here, once.

    It runs nothing: a skill's scripts need a tool of the agent's, with that tool's permissions.
    """

    def __init__(self, directory: str | PathLike[str], *more: str | PathLike[str]) -> None:
        self.problems: list[str] = []
        """What is wrong with each skill that did not load. These are logged too."""
        self.withheld: list[str] = []
        """The names of the skills that `disable-model-invocation` keeps from the model."""
        self._skills: dict[str, Skill] = {}
        for given in (directory, *more):
            if not (folder := Path(given).expanduser()).is_dir():
                raise ConfigurationError(
                    f"Skills: {folder.absolute()} is not a directory. Give one that holds skills, "
                    "each a folder with a SKILL.md."
                )
            if not (files := list(find_skill_files(folder.absolute()))):
                self.problems.append(f"{folder} has no folder with a SKILL.md. Check the path.")
            for file in files:
                self._add(file)
        for problem in self.problems:
            log().warning("a skill did not load", problem=problem)
        functions = (self.load_skill, self.read_skill_file)
        self._tools = [FunctionTool(function, read_only=True) for function in functions]

    @property
    def names(self) -> list[str]:
        """The names of the skills that the model is offered."""
        return list(self._skills)

    async def tools(self) -> Sequence[Tool]:
        """`load_skill` and `read_skill_file`, unless there are no skills."""
        return self._tools if self._skills else ()

    async def instructions(self, ctx: ReplyContext) -> str:
        """The list of the skills, each with its description."""
        lines = [f"- {skill.name}: {skill.description}" for skill in self._skills.values()]
        return "\n".join([_INTRODUCTION, *lines]) if lines else ""

    def load_skill(self, name: str) -> str:
        """Get a skill's instructions, and the list of its files.

        Args:
            name: As the list of skills has it.
        """
        file = self._named(name).file
        try:
            skill = read_skill(file)
        except BrokenSkill as error:
            raise ToolError(f"{file} {error}.") from None
        if not skill.is_for_model:  # it has been edited since the list was made
            raise ToolError(f"The skill {name} is now only for people to invoke. Do without it.")
        if not (files := _other_files(skill)):
            return skill.instructions or skill.description
        where = f"The skill's folder is {skill.folder}. Read these with read_skill_file:"
        return scrub("\n".join([skill.instructions, "", where, *files]))

    def read_skill_file(
        self,
        ctx: ToolContext,
        name: str,
        path: str,
        offset: Annotated[int, Field(ge=1)] = 1,
    ) -> str | DataBlock:
        """Read a file of a skill. Each line of text comes after its number and a tab.

        Args:
            name: The skill's.
            path: Relative to the skill's folder.
            offset: The number of the first line to show.
        """
        folder = self._named(name).folder
        try:
            Workspace((folder,)).locate(path)
        except (InputRefused, ValueError):
            raise ToolError(
                f"{clip(path, 200)!r} is outside the skill's folder. load_skill lists its files."
            ) from None
        with as_refusals():
            return read(replace(ctx, working_directories=(folder,)), path, offset)

    def _add(self, file: Path) -> None:
        try:
            skill = read_skill(file)
            if not skill.is_for_model:
                self.withheld.append(skill.name)
            elif (first := self._skills.setdefault(skill.name, skill)).file != skill.file:
                raise BrokenSkill(f"has the name {skill.name!r}, as {first.file} has. Rename one")
        except BrokenSkill as error:
            self.problems.append(f"{file} {error}.")

    def _named(self, name: str) -> Skill:
        if name not in self._skills:
            raise ToolError(
                f"There is no skill {clip(name, 80)!r}. The skills are {', '.join(self._skills)}."
            )
        return self._skills[name]


def _other_files(skill: Skill) -> list[str]:
    seen = islice(Workspace((skill.folder,)).walk(skill.folder, Glob("**/*")), _ENTRIES_SEEN)
    paths = [path for path, _ in filter(None, seen) if path != skill.file]
    names = [str(path.relative_to(skill.folder)) for path in paths[:_FILES_LISTED]]
    return [*names, "[and more]"] if len(paths) > _FILES_LISTED else names
