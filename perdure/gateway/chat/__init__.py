"""The protocols of stock chat front ends: AG-UI and the Vercel AI SDK's.

A protocol's `input` reads its request as a `ChatInput`, and `plans` decides what that asks of the
session. `thread` follows the session, and a protocol's `output` translates each change of it. All
of those are pure. `serving` and `routes` do the I/O.
"""
