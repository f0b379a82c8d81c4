"""Holds activities, by default between their commit and their completion."""

import asyncio

from temporalio.worker import ActivityInboundInterceptor, Interceptor


class Gate(Interceptor):
    """Until `release` is set, holds each activity whose result meets `condition`.

    With `before`, holds each whose input meets it, before it begins.
    """

    def __init__(self, condition, *, before=False):
        self.condition, self.before = condition, before
        self.reached, self.release = asyncio.Event(), asyncio.Event()

    async def hold(self, value):
        if isinstance(value, dict) and self.condition(value):
            self.reached.set()
            await self.release.wait()

    def intercept_activity(self, next):
        gate = self

        class Inbound(ActivityInboundInterceptor):
            async def execute_activity(self, input):
                if gate.before:
                    await gate.hold(input.args[0])
                result = await super().execute_activity(input)
                if not gate.before:
                    await gate.hold(result)
                return result

        return Inbound(next)
