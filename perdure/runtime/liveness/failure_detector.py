"""Deciding, from one look after another at its lock and its lease, that a worker is lost."""

from collections.abc import Sequence
from dataclasses import dataclass

from perdure.store.workers.workers import Peer

# A worker whose connection has dropped needs about this long to notice and take its lock again.
_RELOCK_SECONDS = 0.25
# Whatever kept the observer from looking, such as a store that was down or locked, may have kept
# its peers from renewing too. So a gap between two looks counts for no more than this.
_LONGEST_GAP = 0.2


@dataclass(frozen=True)
class Suspicion:
    """For how many seconds a peer has been seen with this renewal, and without its lock."""

    peer: Peer
    silent: float = 0
    unlocked: float = 0
    was_seen_locked: bool = False

    @property
    def is_dead(self) -> bool:
        return self.unlocked >= _RELOCK_SECONDS

    @property
    def is_lost(self) -> bool:
        return self.is_dead or self.silent >= self.peer.lease_seconds


def suspect(
    before: Sequence[Suspicion], peers: Sequence[Peer], gap: float, *, after_outage: bool = False
) -> list[Suspicion]:
    """What a look at `peers` shows, `gap` seconds after the one that showed `before`.

    Only the observer's own clock is read, so the hosts' clocks need not agree.

    An outage frees every lock, and some workers take longer than others to connect again. So for a
    while `after_outage`, nothing counts against a peer until it has been seen to be back.
    """
    known, gap = {one.peer.id: one for one in before}, min(gap, _LONGEST_GAP)

    def update(peer: Peer) -> Suspicion:
        last = known.get(peer.id)
        is_back = not peer.is_unlocked or (last is not None and last.was_seen_locked)
        if (
            last is None
            or last.peer.renewed_at != peer.renewed_at
            or (after_outage and not is_back)
        ):
            return Suspicion(peer, was_seen_locked=is_back)
        unlocked = last.unlocked + gap if last.peer.is_unlocked and peer.is_unlocked else 0
        return Suspicion(peer, last.silent + gap, unlocked, is_back)

    return [update(peer) for peer in peers]
