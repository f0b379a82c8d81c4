"""The gateway and its tokens."""

from typing import Annotated

from typer import Argument, Option, Typer

import perdure
from perdure.cli import commands, terminal
from perdure.cli.arguments import values
from perdure.cli.arguments.run_agents import GATEWAY_PORT, LOOPBACK, Grace, LogLevel, Origins
from perdure.cli.arguments.shared import AsJson, OptionalApp, async_command, execute
from perdure.cli.process.clients import reading
from perdure.cli.process.listening import listen

group = Typer()
token = Typer(no_args_is_help=True, help="Make, list and revoke the gateway's tokens.")
group.add_typer(token, name="token")


@group.command()
def serve(
    app: OptionalApp = None,
    host: Annotated[str, Option(help="0.0.0.0 is every interface.")] = LOOPBACK,
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free one.")] = GATEWAY_PORT,
    agents: Annotated[
        list[str] | None,
        Option("--agent", metavar="NAME", help="Offer only this agent. May be repeated."),
    ] = None,
    origins: Origins = None,
    jwt_issuer: Annotated[
        str, Option(envvar="PERDURE_JWT_ISSUER", metavar="ISS", help="Accept its JWTs too.")
    ] = "",
    jwt_audience: Annotated[
        str, Option(envvar="PERDURE_JWT_AUDIENCE", metavar="AUD", help="Whom they must be for.")
    ] = "",
    jwt_keys: Annotated[
        str,
        Option(
            envvar="PERDURE_JWT_KEYS",
            metavar="URL|FILE",
            help="A JSON Web Key Set. A file may hold a public key in PEM or a secret instead.",
        ),
    ] = "",
    jwt_without_labels: Annotated[
        bool,
        Option(
            "--jwt-without-labels",
            envvar="PERDURE_JWT_WITHOUT_LABELS",
            help="Accept a JWT with no claim `labels`, which reaches every tenant.",
        ),
    ] = False,
    grace: Grace = 30,
    log_level: LogLevel = "info",
) -> None:
    """Run the HTTP gateway until SIGTERM or Ctrl-C.

    A worker runs too if APP is given. Callers need a token: see `perdure token create`.
    """
    from perdure.cli.commands import serve  # before the app's folder joins `sys.path`

    loaded = values.app(app) if app else None
    jwts = serve.read_jwt_options(jwt_issuer, jwt_audience, jwt_keys, jwt_without_labels)
    listener = listen(host, port)
    execute(serve.serve(loaded, listener, jwts, agents, origins or [], grace), log_level)


@async_command(token)
async def create(
    name: Annotated[str, Argument(metavar="NAME", help="Whom it stands for.")],
    roles: Annotated[
        list[str],
        Option(
            "--role",
            metavar="ROLE",
            help="user, approver, admin, or one that an answered_by names. May be repeated.",
        ),
    ],
    labels: Annotated[
        list[str] | None,
        Option("--label", metavar="K=V", help="Reach only sessions with it. May be repeated."),
    ] = None,
    expires_in: Annotated[
        str | None, Option(metavar="AGE", help="Such as 12h or 90d. Default: never.")
    ] = None,
) -> None:
    """Print a new token. Only its hash is stored, so keep it now."""
    life = None if expires_in is None else values.duration(expires_in, "--expires-in")
    wanted = values.labels(labels)
    async with await perdure.Client.connect(lazy=True) as client:
        print(await client.create_token(name, roles=roles, labels=wanted, expires_in=life))


@token.command("list")
def list_tokens(as_json: AsJson = False) -> None:
    """List the tokens that have not been revoked."""
    execute(commands.lists.tokens(as_json))


@async_command(token)
async def revoke(
    which: Annotated[
        str, Argument(metavar="ID|NAME", help="One token's id, or a name for all of its tokens.")
    ],
    as_json: AsJson = False,
) -> None:
    """Revoke a token, which also ends its open streams."""
    async with reading() as client:
        revoked = await client.revoke_token(which)
    words = f"Revoked {terminal.count(len(revoked), 'token')} of {revoked[0].name}."
    terminal.report(as_json, {"revoked": [token.id for token in revoked]}, words)
