"""Finding the agents in an APP: a file or a module, and perhaps `:name`."""

import importlib
import importlib.util
import sys
import sysconfig
import traceback
from collections.abc import Callable, Mapping
from contextlib import redirect_stdout
from dataclasses import dataclass, field
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

import perdure
from perdure.agent import Agent, by_name
from perdure.core.errors import ConfigurationError, PerdureError, UnknownAgent
from perdure.observability.redaction import describe
from perdure.tools.sub_agent import sub_agents_of

# An error is located at the last line that ran outside these.
_LIBRARIES = (
    "<",
    *perdure.__path__,
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
)


@dataclass(frozen=True)
class App:
    name: str
    """The APP argument, as the user gave it."""
    agents: dict[str, Agent]
    """The app's agents and their sub-agents, by name."""
    members: Mapping[str, Any] = field(default_factory=dict)
    """Everything at the top level of the app's module, by name."""

    def function(self, given: str, option: str) -> Callable[..., Any]:
        """The function that an option names: one of the app's, or `FILE:NAME` or `MODULE:NAME`."""
        source, _, name = given.rpartition(":")
        if not callable(found := (vars(_import(source)) if source else self.members).get(name)):
            raise ConfigurationError(
                f"{option} is {given!r}, but {source or self.name} has no function {name!r}. "
                "Give the name of one in the app, or FILE:NAME."
            )
        function: Callable[..., Any] = found
        return function

    def choose(self, name: str | None) -> Agent:
        """The agent of that name; by default the only one that no other agent holds."""
        if name is not None:
            if name not in self.agents:
                raise UnknownAgent(f"{self.name} has no agent {name!r}. {self._choice}")
            return self.agents[name]
        if len(leaders := self.leaders) != 1:
            raise ConfigurationError(f"{self.name} has several agents. {self._choice}")
        return leaders[0]

    @property
    def leaders(self) -> list[Agent]:
        """The agents that no other agent delegates to or hands off to."""
        targets = [target for agent in self.agents.values() for target in agent.handoffs]
        return [agent for agent in self.served if agent not in targets]

    @property
    def served(self) -> list[Agent]:
        """What a worker is given. A gateway offers these, and not their sub-agents."""
        held = [one for agent in self.agents.values() for one in sub_agents_of(agent)]
        return [agent for agent in self.agents.values() if agent not in held]

    @property
    def _choice(self) -> str:
        return f"Choose with --agent from: {', '.join(sorted(self.agents))}."


def load(app: str) -> App:
    source, name = _split(app)
    members = vars(_import(source))
    agents = [value for value in members.values() if isinstance(value, Agent)]
    if name:
        named = members.get(name)
        chosen: list[Any] = list(named) if isinstance(named, list | tuple) else [named]
        if not (chosen and all(isinstance(agent, Agent) for agent in chosen)):
            chosen = [agent for agent in agents if agent.name == name]
        if not chosen:
            known = ", ".join(key for key, value in members.items() if isinstance(value, Agent))
            raise ConfigurationError(f"{source} has no Agent {name!r}. It has: {known or 'none'}.")
        agents = chosen
    if not agents:
        raise ConfigurationError(
            f"{source} has no agents. Assign one at its top level: helper = Agent(...)."
        )
    return App(app, by_name(agents), members)


def folder_of(app: str) -> Path:
    """The folder with an app's file, or its whole package. None of the app's code runs."""
    source, _ = _split(app)
    top = source.partition(".")[0]
    if not _is_module(source):
        folder = Path(source).resolve().parent
    elif spec := PathFinder.find_spec(top, [str(Path.cwd())]) or importlib.util.find_spec(top):
        places = spec.submodule_search_locations or [str(Path(spec.origin or "").parent)]
        folder = Path(next(iter(places))).resolve()
    else:
        raise _no_module(source)
    while (folder.parent / "__init__.py").exists() and folder != folder.parent:
        folder = folder.parent
    return folder


def _split(app: str) -> tuple[str, str]:
    source, _, name = app.rpartition(":")
    return (source, name) if source and name.replace("-", "_").isidentifier() else (app, "")


def _no_module(source: str) -> ConfigurationError:
    return ConfigurationError(
        f"There is no module {source}, here or installed. Give a .py file or a module."
    )


def _is_module(source: str) -> bool:
    path = Path(source)
    is_module = all(map(str.isidentifier, source.split("."))) and path.suffix != ".py"
    if not (is_module or (path.suffix == ".py" and path.is_file())):
        raise ConfigurationError(f"There is no Python file {source}. Give a .py file or a module.")
    return is_module


def _import(source: str) -> ModuleType:
    path = Path(source)
    if is_module := _is_module(source):
        sys.path.insert(0, str(Path.cwd()))
    try:
        with redirect_stdout(sys.stderr):  # stdout may be promised to JSON
            return importlib.import_module(source) if is_module else _run_file(path.absolute())
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{source}.".startswith(f"{error.name}."):
            raise _no_module(source) from None
        raise ConfigurationError(f"Cannot load {source}: {_explain(error)}") from None


def _run_file(path: Path) -> ModuleType:
    package = _import_package_of(path)
    sys.path.insert(0, str(path.resolve().parent))  # as Python would, for the app's neighbours
    if package and path.stem == "__init__":
        return sys.modules[package]
    # Under its own names where those are free, so that a neighbour's import does not run it again.
    short_name = "_perdure_app" if path.stem in sys.modules else path.stem
    name = f"{package}.{path.stem}" if package else short_name
    if package and name in sys.modules:  # the package imports it
        return sys.modules[name]
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = sys.modules[short_name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _import_package_of(path: Path) -> str | None:
    """Import the package that a file is in, if any, and return its name."""
    root = next(folder for folder in path.parents if not (folder / "__init__.py").exists())
    if root == path.parent and path.is_relative_to(Path.cwd()):
        root = Path.cwd()  # a package needs no __init__.py
    parts = path.parent.relative_to(root).parts
    if not (parts and all(map(str.isidentifier, parts))):
        return None
    sys.path.insert(0, str(root))
    # An installed package or a neighbour of the file may have the folder's name.
    spec = None if parts[0] in sys.modules else importlib.util.find_spec(parts[0])
    places = map(Path, (spec and spec.submodule_search_locations) or ())
    is_neighbour = parts[0] != path.stem and path.with_name(f"{parts[0]}.py").exists()
    if root / parts[0] not in places or is_neighbour:
        sys.path.remove(str(root))
        return None
    return importlib.import_module(".".join(parts)).__name__


def _explain(error: BaseException) -> str:
    if isinstance(error, SyntaxError) and error.filename:
        return f"{_place(error.filename, error.lineno)}: {type(error).__name__}: {error.msg}"
    problem = str(error) if isinstance(error, PerdureError) else describe(error)
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith(_LIBRARIES)]
    last = (own or frames)[-1]
    return f"{_place(last.filename, last.lineno)}: {problem}"


def _place(file: str, line: int | None) -> str:
    path, here = Path(file), Path.cwd()
    return f"{path.relative_to(here) if path.is_relative_to(here) else path}:{line}"
