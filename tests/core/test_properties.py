"""The pure core, driven by random turns, answers, crashes and interrupts."""

from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from perdure.core import answers as answering
from perdure.core import calls
from perdure.core.base_record import now
from perdure.core.calls import CallRecord, Claim
from perdure.core.errors import InputRefused
from perdure.core.inputs import Confirmation, ExternalResult
from perdure.core.loop import ActOnCalls, Compress, Park, Reason, next_action
from perdure.core.messages import ResultState
from perdure.core.records.results import Ending
from perdure.core.safety import doubts
from perdure.core.state import Failure, LoopSettings, LoopState, Reasoned
from perdure.core.status import status_of_state
from perdure.core.waits import Wait

ASK = Wait(kind="approval")

KINDS = ("allowed", "gated", "denied", "invalid", "external", "gated external")
turns = st.lists(st.tuples(st.sampled_from(KINDS), st.booleans()), max_size=5)
all_settings = st.builds(
    LoopSettings,
    max_iters=st.integers(1, 4),
    max_retries=st.integers(0, 2),
    stop_on_reject=st.booleans(),
    fallback_model=st.sampled_from([None, "other"]),
)


class Simulation:
    """Performs the core's actions as the activities do, with chance in place of the world."""

    def __init__(self, data, settings):
        self.data = data
        self.state = LoopState(reply_id="r", settings=settings)
        self.records, self.kinds, self.turn = {}, {}, []
        self.results, self.runs, self.approvals = Counter(), Counter(), Counter()
        self.attempts = 0

    def draw(self, *options):
        return self.data.draw(st.sampled_from(options))

    def run(self):
        for _ in range(1000):
            match next_action(self.state):
                case Ending() as ending:
                    for record in list(self.records.values()):
                        if not record.result:
                            self.apply(calls.close(record))
                    return ending
                case Reason():
                    self.reason()
                case Compress():
                    self.state = self.state.after_compression()
                case ActOnCalls(batch):
                    assert status_of_state(self.state, has_ended=False) == "running"
                    self.act(self.records[self.draw(*(c.id for c in batch if c.can_advance))])
                case Park():
                    assert status_of_state(self.state, has_ended=False) == "parked"
                    waiting = [call for call in self.records.values() if call.is_waiting]
                    self.answer(self.draw(*waiting), fitting=True)
            self.meddle()
        raise AssertionError("the reply does not end")

    def reason(self):
        assert all(self.results[id] == 1 for id in self.records), "the model saw an open call"
        self.attempts += 1
        assert self.attempts <= 2 * (self.state.settings.max_retries + 1) + 1
        if trouble := self.draw(None, None, None, None, "retryable", "overflow", "permanent"):
            self.state = self.state.after_failure(Failure.model_validate({trouble: True}))
            return
        self.attempts, self.turn = 0, []
        for kind, concurrent in self.data.draw(turns):
            id = f"c{len(self.records)}"
            self.records[id] = CallRecord(id=id, name="t", concurrent=concurrent)
            self.kinds[id] = kind
            self.turn.append(id)
        outlines = [self.records[id].outline() for id in self.turn]
        self.state = self.state.after_reasoning(Reasoned(calls=outlines, answered=not outlines))

    def act(self, call):
        self.check_order(call)
        kind = self.kinds[call.id]
        if call.claim:
            self.apply(doubts.mark_outcome_unknown(call, "lost", self.draw(None, ASK)))
        elif kind in ("invalid", "denied"):
            self.apply(calls.finish(call, ResultState("error" if kind == "invalid" else kind)))
        elif call.state == "pending" and "gated" in kind:
            self.apply(calls.ask(call, [], ASK))
        elif "external" in kind:
            self.enter(calls.submit(call, Wait(kind="result")))
        else:
            call = self.enter(calls.start(call, Claim(token="t", repeatable=False)))
            if self.draw("returns", "returns", "crashes") == "returns":
                self.apply(calls.finish(call, ResultState.SUCCESS))

    def enter(self, change):
        id = change.call.id
        self.runs[id] += 1
        free_runs = "gated" not in self.kinds[id]
        assert self.runs[id] <= self.approvals[id] + free_runs, "it ran without an approval"
        return self.apply(change)

    def check_order(self, call):
        position = self.turn.index(call.id)
        for at, earlier in enumerate(self.turn[:position]):
            together = all(self.records[id].concurrent for id in self.turn[at : position + 1])
            if not together:
                assert self.results[earlier], "it overtook an earlier batch"
                denied = self.records[earlier].result == "denied"
                assert not (denied and self.state.settings.stop_on_reject)

    def meddle(self):
        match self.draw(*["nothing"] * 12, *["answer"] * 6, "old news", "interrupt"):
            case "answer" if self.records:
                self.answer(self.draw(*self.records.values()), fitting=False)
            case "old news" if self.turn:
                stale = CallRecord(id=self.draw(*self.turn), name="t").outline()
                assert self.state.after_calls([stale]) == self.state
            case "interrupt":
                self.state = self.state.but(interrupted=True)

    def answer(self, call, fitting):
        rerun = call.rerun if fitting else self.draw(None, 0, 1, 2)
        confirmation = Confirmation(call_id=call.id, confirmed=self.draw(True, False), rerun=rerun)
        result = ExternalResult(call_id=call.id, output="outside")
        if fitting:
            answer = result if call.state == "submitted" else confirmation
        else:
            answer = self.draw(confirmation, result)
        try:
            answering.check_answers("r", self.records, [answer], now())
        except InputRefused:
            assert not fitting
            return
        if answer is result:
            self.apply(calls.finish(call, ResultState.SUCCESS, kept=result.output))
        else:
            # An approval buys a further run only if it was given knowing of the earlier ones.
            self.approvals[call.id] += answer.confirmed and (rerun or 0) == self.runs[call.id]
            self.apply(answering.confirm(call, answer, now()))

    def apply(self, change):
        self.records[change.call.id] = change.call
        self.results[change.call.id] += change.result is not None
        self.state = self.state.after_calls([change.call.outline()])
        return change.call


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(st.data(), all_settings)
def test_every_reply_ends_with_one_result_per_call_and_no_call_runs_out_of_turn(data, settings):
    simulation = Simulation(data, settings)
    ending = simulation.run()

    assert all(simulation.results[id] == 1 for id in simulation.records)
    assert simulation.state.turns <= settings.max_iters
    if ending.reason == "completed":
        assert not simulation.turn
    if ending.reason == "rejected":
        assert settings.stop_on_reject
