"""Holds activities between their commit and their completion."""

import asyncio

from temporalio.worker import ActivityInboundInterceptor, Interceptor


class Gate(Interceptor):
    """Until `release` is set, holds each activity whose result meets `condition`."""

    def __init__(self, condition):
        self.condition = condition
        self.reached, self.release = asyncio.Event(), asyncio.Event()

    def intercept_activity(self, next):
        gate = self

        class Inbound(ActivityInboundInterceptor):
            async def execute_activity(self, input):
                result = await super().execute_activity(input)
                if isinstance(result, dict) and gate.condition(result):
                    gate.reached.set()
                    await gate.release.wait()
                return result

        return Inbound(next)
