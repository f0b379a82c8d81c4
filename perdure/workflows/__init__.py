"""Control: deterministic code that Temporal replays. docs/contributing.md says how to change it."""

from perdure.workflows.batch import BatchWorkflow
from perdure.workflows.firing import FiringWorkflow
from perdure.workflows.orphan_watch import WatchWorkflow
from perdure.workflows.queue import QueueWorkflow
from perdure.workflows.reply import ReplyWorkflow

WORKFLOWS = (ReplyWorkflow, QueueWorkflow, WatchWorkflow, FiringWorkflow, BatchWorkflow)
