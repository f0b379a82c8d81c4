"""Finding the agents in an APP: a file or a module, and perhaps `:name`."""

import importlib
import importlib.util
import sys
import sysconfig
import traceback
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import perdure
from perdure.agent import Agent, AgentTool, by_name
from perdure.core.errors import ConfigurationError, PerdureError, UnknownAgent
from perdure.core.redaction import describe

# An error is located at the last line that ran outside these.
_LIBRARIES = (
    "<",
    *perdure.__path__,
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
)


@dataclass(frozen=True)
class App:
    name: str
    """As the user gave it."""
    agents: dict[str, Agent]
    """With their sub-agents."""

    def choose(self, name: str | None) -> Agent:
        """The agent of that name; by default the only one that is not another's sub-agent."""
        if name is not None:
            if name not in self.agents:
                raise UnknownAgent(f"{self.name} has no agent {name!r}. {self._choice}")
            return self.agents[name]
        tools = [tool for agent in self.agents.values() for tool in agent.tools]
        leaders = self.agents.keys() - {t.agent.name for t in tools if isinstance(t, AgentTool)}
        if len(leaders) != 1:
            raise ConfigurationError(f"{self.name} has several agents. {self._choice}")
        return self.agents[leaders.pop()]

    @property
    def _choice(self) -> str:
        return f"Choose with --agent from: {', '.join(sorted(self.agents))}."


def load(app: str) -> App:
    source, _, name = app.rpartition(":")
    if not (source and name.replace("-", "_").isidentifier()):
        source, name = app, ""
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
    return App(app, by_name(agents))


def _import(source: str) -> ModuleType:
    path = Path(source)
    is_module = all(map(str.isidentifier, source.split("."))) and path.suffix != ".py"
    if not (is_module or (path.suffix == ".py" and path.is_file())):
        raise ConfigurationError(f"There is no Python file {source}. Give a .py file or a module.")
    # As Python itself would, so that the app can import its neighbours.
    sys.path.insert(0, str(Path.cwd() if is_module else path.resolve().parent))
    try:
        with redirect_stdout(sys.stderr):  # stdout may be promised to JSON
            return importlib.import_module(source) if is_module else _run_file(path)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{source}.".startswith(f"{error.name}."):
            raise ConfigurationError(
                f"There is no module {source}, here or installed. Give a .py file or a module."
            ) from None
        raise ConfigurationError(f"Cannot load {source}: {_explain(error)}") from None


def _run_file(path: Path) -> ModuleType:
    # Under its own name where that is free, so that a neighbour's import does not run it again.
    name = "_perdure_app" if path.stem in sys.modules else path.stem
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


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
