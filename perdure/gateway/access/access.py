"""What one caller can do. Each act is authorised, and then handed to the client.

Nothing here knows of HTTP, so the routes, the chat protocols and a page can all act through it.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial

from perdure.client import Client, Reply
from perdure.client.reply import Receipt
from perdure.client.reply_starter import Input
from perdure.contracts.public import OnBusy, PendingCall
from perdure.contracts.snapshot import Snapshot
from perdure.core.base_record import Json
from perdure.core.errors import InputRefused, NotFound
from perdure.core.inputs import Confirmation, ExternalResult, count_parts, read, read_messages
from perdure.core.messages import Msg, blocks_of
from perdure.core.records.reply_context import with_caller_context
from perdure.core.records.session_details import Labels
from perdure.core.records.session_records import CallAudit, ReplyInfo, SessionInfo
from perdure.core.safety.holds import EarlierCall
from perdure.core.safety.permissions import PermissionRule
from perdure.core.text import clip
from perdure.gateway.access import inputs
from perdure.gateway.access.lists import Lists
from perdure.gateway.access.offered_agents import OfferedAgents
from perdure.gateway.access.screened_client import screened
from perdure.gateway.auth.authorisation import Act, Call, Subject, authorise, roles_in
from perdure.gateway.auth.principal import Principal
from perdure.plumbing.large_work import MANY_PARTS, off_loop_if


class Access:
    """The client as one caller may use it.

    Every method raises `NotFound` for what the caller may not see, and `InputRefused` with the code
    `forbidden` for what it may see but not do. A `key` makes an act idempotent. What a method
    returns has a notice in place of each cause of failure that the caller may not read.
    """

    def __init__(self, client: Client, agents: OfferedAgents, principal: Principal) -> None:
        self.principal, self.agents = principal, agents
        self.lists = Lists(client, principal)
        self._client = screened(client, principal)

    async def session(self, id: str) -> SessionInfo:
        """A session's details and status. Whoever may read its root may read a sub-agent's."""
        info = await self._client.session(id)
        self._require([Act.READ], await self._client.session(info.root) if info.root else info)
        return info

    async def is_new(self, session: str) -> bool:
        """Whether nobody has that id, which a start would tell the caller too."""
        return await self._find(session) is None

    async def snapshot(self, session: str) -> Snapshot:
        """All that a chat window shows of a session, from one consistent read."""
        await self.session(session)
        return await self._client.snapshot(session)

    async def history(
        self, session: str, *, limit: int | None = None, offset: int = 0
    ) -> list[Msg]:
        """A session's transcript, or a page of it, oldest first."""
        await self.session(session)
        return await self._client.history(session, limit=limit, offset=offset)

    async def replies(self, session: str) -> list[ReplyInfo]:
        """A session's replies, oldest first."""
        await self.session(session)
        return await self._client.replies(session)

    async def calls(self, session: str) -> list[CallAudit]:
        """A session's tool calls, each with the decisions about it."""
        await self.session(session)
        return await self._client.calls(session)

    async def waiting(self, session: str) -> list[PendingCall]:
        """All of a session's waiting calls, whoever may answer them."""
        await self.session(session)
        return await self._client.pending(session)

    async def would_drop(self, session: str, before: str | None = None) -> list[EarlierCall]:
        """The effects whose calls a rewind would drop; or, with no `before`, a regenerate."""
        await self.session(session)
        return await self._client.would_drop(session, before=before)

    async def reply(self, session: str, reply_id: str | None = None) -> Reply:
        """A reply to read, by default the latest.

        The reply's own methods check no rights, so answer and interrupt it through this class.
        """
        await self.session(session)
        return await self._client.reply(session, reply_id)

    def may(self, act: Act, session: Subject, call: Call | None = None) -> bool:
        """Whether the caller may do that to a session. For an act on a call, give the call too."""
        return authorise(self.principal, act, session, call) is None

    def may_answer(self, call: PendingCall) -> bool:
        """Whether the caller may answer a waiting call."""
        return self.may(Act.ANSWER, call, call)

    def may_settle(self, call: Call) -> bool:
        """Whether the caller may say what became of a call in doubt."""
        return self.may(Act.SETTLE, call, call)

    async def start(
        self,
        agent: str,
        input: Input = None,
        *,
        session: str,
        key: str | None = None,
        on_busy: OnBusy = "refuse",
        metadata: Json | None = None,
        owner: str | None = None,
        labels: Labels | None = None,
        title: str | None = None,
        origin: Json | None = None,
        caller_context: Sequence[tuple[str, str]] = (),
    ) -> Reply:
        """Start a reply or steer one, in a session that is made for the caller if it is new.

        Args:
            owner: An admin that names the owner passes on that owner's words. Otherwise what it
                writes in another's session is signed with its id.
            origin: The gateway's own note of how the messages came. It becomes their metadata.
        """
        read_input = partial(read_messages, input, self._client.limits)
        messages = await off_loop_if(count_parts(input) > MANY_PARTS, read_input)
        acts = list(inputs.acts_of_sending(messages))
        if origin:
            input = messages = [message.but(metadata=origin) for message in messages]
        if not (metadata is None and owner is None and labels is None):
            acts.append(Act.SET_DETAILS)
        await inputs.check_not_reserved(self._client, session)
        info = await self._find(session)
        self._require([Act.DRIVE if info else Act.CREATE, *acts], info)
        labels = inputs.with_own_labels(self.principal, labels or {})
        await self.agents.check(agent, info)
        info = info or await self._create(session, owner or self.principal.id, labels, title)
        _check_is_root(info)
        if owner is None and self._is_anothers(info):
            input = messages = [inputs.signed(one, self.principal.id) for one in messages]
        return await self._client.start(
            agent,
            input if isinstance(input, str) else messages,
            session=session,
            reply_id=self._reply_id(session, "start", key),
            metadata=with_caller_context(metadata, caller_context),
            on_busy=on_busy,
            # Should the session have been erased and made anew meanwhile, this refuses the start.
            owner=info.owner if owner is None else owner,
            labels=info.labels,
        )

    async def interrupt(self, session: str) -> None:
        """End the session's open reply, if it has one. An unread message then starts the next."""
        await self._to_drive(session)
        await self._client.interrupt(session)

    async def stop(self, session: str) -> list[Msg]:
        """End the open reply and start no other. Returns the messages that were still unread."""
        await self._to_drive(session)
        return await self._client.stop(session)

    async def resume(
        self, session: str, *, agent: str | None = None, key: str | None = None
    ) -> Reply:
        """Carry a session's work on with no new message, as after an error or an interrupt."""
        agent = await self._agent_to_go_on(session, agent)
        reply_id = self._reply_id(session, "resume", key)
        return await self._client.resume(session, agent=agent, reply_id=reply_id)

    async def regenerate(
        self, session: str, *, agent: str | None = None, key: str | None = None
    ) -> Reply:
        """Drop the last reply, and do it again from the same input."""
        agent = await self._agent_to_go_on(session, agent, regenerate=True)
        reply_id = self._reply_id(session, "regenerate", key)
        return await self._client.regenerate(session, agent=agent, reply_id=reply_id)

    async def rewind(self, session: str, *, before: str) -> SessionInfo:
        """Cut a session back to before a message or a call, and return a copy of it as it was."""
        await self._to_drive(session)
        return await self._client.rewind(session, before=before)

    async def fork(
        self, session: str, *, before: str | None = None, to: str | None = None
    ) -> SessionInfo:
        """Copy a session, or the start of it, to a new one with the same labels.

        An admin's fork of another's session is the admin's, and its title says what it is.
        """
        info = await self._to_drive(session)
        if to is not None:
            await inputs.check_not_reserved(self._client, to)
        if not self._is_anothers(info):
            return await self._client.fork(session, before=before, to=to)
        title = f"Fork of {info.owner}'s chat: {info.title or info.id}"
        title = clip(title, self._client.limits.title_bytes - len("…".encode()))
        return await self._client.fork(
            session, before=before, to=to, owner=self.principal.id, title=title
        )

    async def update(
        self,
        session: str,
        *,
        title: str | None = None,
        labels: Labels | None = None,
        hidden: bool | None = None,
    ) -> SessionInfo:
        """Set whichever is given. Only an admin may set labels. An owner's hiding stops it too."""
        info = await self._to_drive(session)
        if labels is not None:
            self._require([Act.SET_DETAILS], info)
            labels = inputs.with_own_labels(self.principal, labels)
        if hidden and info.owner == self.principal.id:
            await self._client.stop(session)
        return await self._client.update_session(session, title=title, labels=labels, hidden=hidden)

    async def delete(self, session: str, *, stop: bool = False) -> None:
        """An admin erases a session. Its owner stops and hides it, so that the record stays.

        Args:
            stop: Stop a busy session first. Without it, an admin is refused one.
        """
        if self.may(Act.ERASE, await self._to_drive(session)):
            await self._client.delete(session, stop=stop)
        else:
            await self.update(session, hidden=True)

    async def release(self, session: str) -> SessionInfo:
        """Free a session from the host that runs its tools. Only an admin may."""
        self._require([Act.RELEASE], await self.session(session))
        return await self._client.release(session)

    async def confirm(
        self,
        session: str,
        call_id: str,
        *,
        input: Json | str | None = None,
        remember: bool = False,
        rules: list[PermissionRule] | None = None,
        rerun: int | None = None,
        happened: bool | None = None,
        version: int | None = None,
    ) -> Receipt:
        """Approve a waiting call in the caller's name.

        Args:
            input: Replaces the model's input. This takes an approver, and not the owner.
            remember: Allow such calls for the rest of the session. This takes an approver too.
            rules: Rules to add to the session. Only an admin may give them.
            rerun: The call's `rerun`, to run again one whose outcome is unknown.
            happened: Settles the calls in doubt that hold this one, if the caller may.
            version: The call's version as the caller saw it. If the call has changed, or a message
                has come since, the approval is refused.
        """
        fields = {"call_id": call_id, "confirmed": True, "happened": happened, "rerun": rerun}
        amendments = {"input": input, "remember": remember, "rules": rules}
        answer = read(Confirmation, fields | amendments, "answer")
        acts = [Act.ADD_RULES] if rules else []
        if input is not None or remember:
            acts.append(Act.AMEND)
        return await self._answer(session, answer, acts, version)

    async def deny(
        self,
        session: str,
        call_id: str,
        *,
        reason: str | None = None,
        happened: bool | None = None,
        version: int | None = None,
    ) -> Receipt:
        """Deny a waiting call in the caller's name. The model is told the reason."""
        fields = {"call_id": call_id, "confirmed": False, "reason": reason, "happened": happened}
        return await self._answer(session, read(Confirmation, fields, "answer"), [], version)

    async def submit(
        self,
        session: str,
        call_id: str,
        output: object,
        *,
        state: str = "success",
        metadata: Json | None = None,
        version: int | None = None,
    ) -> Receipt:
        """Give the result of an external call, or of one whose outcome is unknown."""
        fields = {"call_id": call_id, "output": output, "state": state, "metadata": metadata or {}}
        answer = read(ExternalResult, fields, "answer")
        acts = [Act.SET_DETAILS] if metadata else []
        if not inputs.is_plain(blocks_of(answer.output)):
            acts.append(Act.AMEND)
        return await self._answer(session, answer, acts, version)

    async def settle(
        self, session: str, call_id: str, *, happened: bool, output: str | None = None
    ) -> CallAudit:
        """Say in the caller's name whether a call in doubt took effect.

        Args:
            output: What came of it, for the model. This takes an approver, and not the owner.
        """
        _check_is_root(info := await self.session(session))
        unsettled = await self._client.unsettled(session)
        call = next((one for one in unsettled if one.id == call_id), None)
        if call is None:
            raise _not_in_doubt(await self._audit(session, call_id))
        self._require([Act.SETTLE] if output is None else [Act.SETTLE, Act.AMEND], info, call)
        return await self._client.settle(
            session, call_id, happened=happened, output=output, by=self.principal.id
        )

    async def _answer(
        self,
        session: str,
        answer: Confirmation | ExternalResult,
        acts: list[Act],
        version: int | None,
    ) -> Receipt:
        """The call may be answered, and then wait for another role, before this answer is judged.

        So the answer names no later version than the one against which it was authorised. The
        worker judges an earlier one, since a message outdates an approval but no other answer.
        """
        _check_is_root(info := await self.session(session))
        pending = await self._client.pending(session)
        call = next((one for one in pending if one.id == answer.call_id), None)
        if call is None:
            raise _not_waiting(await self._audit(session, answer.call_id))
        self._require([Act.ANSWER, *acts], info, call)
        version = call.version if version is None else version
        if version > call.version:
            raise InputRefused("The call has changed. Read it again.", code="call_changed")
        if isinstance(answer, Confirmation):
            answer = answer.but(roles=await self._roles_for(call))
        reply = await self._client.reply(session, call.reply_id)
        return await reply.answer([answer.but(by=self.principal.id, version=version)])

    async def _roles_for(self, call: PendingCall) -> list[str]:
        """An answer also settles the doubts that hold its call, if they ask for one of these.

        A fork's call can be held by a doubt of its source, where the caller may have no say.
        """
        roles = set(roles_in(self.principal, call))
        for source in {one.session for one in call.held_by if one.session != call.session}:
            doubts = await self._client.unsettled(source)
            roles -= {doubt.answered_by for doubt in doubts if not self.may_settle(doubt)}
        return sorted(roles)

    async def _audit(self, session: str, call_id: str) -> CallAudit:
        for call in await self._client.calls(session):
            if call.id == call_id:
                return call
        raise InputRefused("The session has no such call.", code="no_such_call")

    def _is_anothers(self, session: SessionInfo) -> bool:
        return session.owner not in (None, self.principal.id)

    def _require(
        self, acts: Iterable[Act], session: SessionInfo | None, call: Call | None = None
    ) -> None:
        for act in acts:
            if refusal := authorise(self.principal, act, session, call):
                if refusal.is_hidden:
                    raise NotFound("There is no such session.")
                raise InputRefused(refusal.reason, code="forbidden")

    async def _find(self, session: str) -> SessionInfo | None:
        with suppress(NotFound):
            return await self._client.session(session)
        return None

    async def _create(
        self, session: str, owner: str, labels: Labels, title: str | None
    ) -> SessionInfo:
        """Someone else may have made the session first, so what comes back is authorised again."""
        try:
            info = await self._client.ensure_session(
                session, owner=owner, labels=labels, title=title
            )
        except InputRefused as error:
            if error.code not in ("wrong_owner", "session_busy", "id_taken"):
                raise
            info = await self._client.session(session)
        self._require([Act.DRIVE], info)
        return info

    async def _to_drive(self, session: str) -> SessionInfo:
        self._require([Act.DRIVE], info := await self.session(session))
        _check_is_root(info)
        return info

    async def _agent_to_go_on(
        self, session: str, agent: str | None, *, regenerate: bool = False
    ) -> str | None:
        """A fork or a rewind can make any earlier reply's agent the default, offered or not."""
        info = await self._to_drive(session)
        if agent is None:
            agent = await self._client.agent_to_resume(session, regenerate=regenerate)
        if agent is not None:
            await self.agents.check(agent, info)
        return agent

    def _reply_id(self, session: str, purpose: str, key: str | None) -> str | None:
        return inputs.reply_id_for(session, self.principal.id, purpose, key)


def _check_is_root(session: SessionInfo) -> None:
    if session.root:
        raise InputRefused(
            f"That is a sub-agent's. Use session {session.root!r}.", code="sub_agent"
        )


def _not_in_doubt(call: CallAudit) -> InputRefused:
    if any(decision.verdict == "settled" for decision in call.decisions):
        return _not_waiting(call)
    return InputRefused("The call is not in doubt, so it needs no settling.", code="not_in_doubt")


def _not_waiting(call: CallAudit) -> InputRefused:
    if not call.decisions:
        return InputRefused(f"The call is not waiting, but {call.state}.", code="not_waiting")
    last = call.decisions[-1]
    if last.verdict == "expired":
        return InputRefused("The call's deadline has passed.", code="expired")
    who = f" by {last.by}" if last.by else ""
    return InputRefused(f"The call has been {last.verdict}{who}.", code="already_answered")
