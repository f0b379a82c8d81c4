"""Settings from the environment."""

import os
from dataclasses import fields
from pathlib import Path

from perdure.core.errors import ConfigurationError
from perdure.core.records.limits import Limits

Directory = str | os.PathLike[str]


def home(given: Directory | None = None) -> Path:
    """Where the embedded server and the default store keep their files."""
    return Path(given or os.environ.get("PERDURE_HOME") or ".perdure").expanduser().absolute()


def make_home(given: Directory | None = None) -> Path:
    path = home(given)
    try:
        if not path.is_dir():
            path.mkdir(mode=0o700, parents=True, exist_ok=True)
            (path / ".gitignore").write_text("*\n")
    except OSError as error:
        raise ConfigurationError(
            f"Cannot create {path} ({error.strerror}). Set PERDURE_HOME to a writable folder."
        ) from None
    return path


def store_address(given: str | None, given_home: Directory | None) -> str:
    return given or os.environ.get("PERDURE_STORE") or f"sqlite:///{make_home(given_home)}/store.db"


def task_queue(given: str | None = None) -> str:
    return given or os.environ.get("PERDURE_TASK_QUEUE") or "perdure"


def limits() -> Limits:
    values = {}
    for field in fields(Limits):
        variable = f"PERDURE_MAX_{field.name.upper()}"
        if text := os.environ.get(variable):
            try:
                values[field.name] = int(text)
            except ValueError:
                raise ConfigurationError(f"{variable} is {text!r}. Give a whole number.") from None
    return Limits(**values)
