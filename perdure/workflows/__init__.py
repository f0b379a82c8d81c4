"""Control: deterministic code that Temporal replays. docs/contributing.md says how to change it."""

from perdure.workflows.queue import QueueWorkflow
from perdure.workflows.reply import ReplyWorkflow
from perdure.workflows.watch import WatchWorkflow

WORKFLOWS = (ReplyWorkflow, QueueWorkflow, WatchWorkflow)
