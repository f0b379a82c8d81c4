"""A model's Markdown, on a terminal."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from markdown_it import MarkdownIt
from rich.console import Console, ConsoleOptions, RenderableType, RenderResult
from rich.live import Live
from rich.markdown import Markdown
from rich.segment import Segment
from rich.spinner import Spinner
from rich.text import Text

from perdure.cli.terminal.screen import Screen, readable

# Each of these would hide some of the text, or turn it into other characters.
_HIDING = ["autolink", "entity", "html_block", "html_inline", "image", "link", "reference"]
_PARSER = MarkdownIt().enable(["strikethrough", "table"]).disable(_HIDING)
# Past these many characters, Markdown is too slow to render: many times a second, or at all.
_LONGEST_LIVE, _LONGEST = 10_000, 200_000
# The parser drops what is nested much deeper than this.
_DEEPEST = 15


def markdown(text: str) -> RenderableType:
    text = readable(text)
    tokens = _PARSER.parse(text) if len(text) <= _LONGEST else []
    if not tokens or any(token.level > _DEEPEST for token in tokens):
        return Text(text)
    rendered = Markdown("", code_theme="ansi_dark", hyperlinks=False)
    rendered.parsed = tokens
    return rendered


class Stream:
    """The end of a turn's text while it arrives. It leaves no trace, so it can be abandoned."""

    def __init__(self, screen: Screen) -> None:
        self._screen = screen
        self._showing = ExitStack()
        self._deltas: list[str] = []
        self._spinner = Spinner("dots", style="dim")

    def start(self, activity: str) -> None:
        self.stop()
        self.relabel(activity)
        if self._screen.is_interactive:
            live = Live(
                self,
                console=self._screen,
                transient=True,
                refresh_per_second=10,
                redirect_stderr=sys.stderr.isatty(),
            )
            self._showing.enter_context(_without_echo())
            self._showing.enter_context(live)

    def add(self, delta: str) -> None:
        self._deltas.append(delta)

    def relabel(self, activity: str) -> None:
        """Say what goes on now, and keep the text so far."""
        self._spinner.text = Text(activity, "dim")

    def stop(self) -> None:
        self._deltas = []
        self._showing.close()

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        if text := "".join(self._deltas):
            is_long = len(text) > _LONGEST_LIVE
            shown = Text(readable(text[-_LONGEST_LIVE:])) if is_long else markdown(text)
            # What scrolls off the screen could not be taken back.
            room = max(console.height - 2, 1)
            for line in console.render_lines(shown, options, pad=False)[-room:]:
                yield from (*line, Segment.line())
        yield self._spinner


@contextmanager
def _without_echo() -> Iterator[None]:
    """An echoed key moves the cursor, and the display would then fail to erase itself."""
    with ExitStack() as stack:
        if sys.platform != "win32":
            import termios

            with suppress(OSError, termios.error):  # stdin is no terminal
                if os.tcgetpgrp(0) == os.getpgrp():  # a background job may not change it
                    usual, quiet = termios.tcgetattr(0), termios.tcgetattr(0)
                    quiet[3] &= ~termios.ECHO
                    termios.tcsetattr(0, termios.TCSANOW, quiet)
                    stack.callback(termios.tcsetattr, 0, termios.TCSANOW, usual)
        yield
