"""The gateway's socket, which is opened first so that a port that is taken is reported at once."""

import socket
from contextlib import suppress

from perdure.core.errors import ConfigurationError

_BACKLOG = 2048
_MOST_FILES = 10_240  # macOS refuses more


def listen(host: str, port: int) -> socket.socket:
    _allow_many_connections()
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host.strip("[]"), port), family=family, backlog=_BACKLOG)
    except (OSError, TypeError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise ConfigurationError(
            f"Cannot listen on port {port} of {host} ({cause}). Give --port a free port, and "
            "--host an address of this machine."
        ) from None


def listen_near(host: str, port: int) -> socket.socket:
    """Listen on that port if it is free, and otherwise on any."""
    with suppress(ConfigurationError):
        return listen(host, port)
    return listen(host, 0)


def url_of(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _allow_many_connections() -> None:
    """Each stream is an open file, and many systems start a process with room for only 1,024."""
    with suppress(ImportError, ValueError, OSError):
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 < soft < (wanted := _MOST_FILES if hard == resource.RLIM_INFINITY else hard):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
