"""Following a reply live, as its subscribers do, and keeping what they saw for the checks."""

import asyncio
from contextlib import aclosing
from dataclasses import dataclass, field
from itertools import cycle

from perdure import Reply


@dataclass
class Watched:
    reply: Reply
    steady: list = field(default_factory=list)
    """What one subscription got, from start to end."""
    fitful: list = field(default_factory=list)
    """What a subscriber got who kept leaving, and coming back with the last offset."""
    was_interrupted: bool = False

    async def follow(self, on_event=lambda event: None):
        async with asyncio.TaskGroup() as group:
            group.create_task(self._follow_fitfully())
            async for event in self.reply.events():
                self.steady.append(event)
                on_event(event)

    async def _follow_fitfully(self):
        seen = self.fitful
        for stay in cycle([1, 23, 7, 40]):
            async with aclosing(self.reply.events(seen[-1].offset if seen else 0)) as events:
                for _ in range(stay):
                    if (event := await anext(events, None)) is None:
                        return
                    seen.append(event)
