"""Control: deterministic code that Temporal replays. docs/contributing.md says how to change it."""

from temporalio import workflow

# A sandbox that Perdure's plugin has not set up, such as a replayer's, would otherwise import the
# workflows and the core again for each run, which takes a second.
with workflow.unsafe.imports_passed_through():
    from perdure.workflows.batch import BatchWorkflow
    from perdure.workflows.firing import FiringWorkflow
    from perdure.workflows.orphan_watch import WatchWorkflow
    from perdure.workflows.queue import QueueWorkflow
    from perdure.workflows.reply import ReplyWorkflow

WORKFLOWS = (ReplyWorkflow, QueueWorkflow, WatchWorkflow, FiringWorkflow, BatchWorkflow)
