"""When one look after another at a peer adds up to its loss."""

from perdure.runtime.liveness.failure_detector import suspect
from perdure.store.workers.workers import Peer


def look(*, unlocked=False, renewed_at=0.0, gap=0.125):
    return Peer("w", "1@host", renewed_at, lease_seconds=5, is_unlocked=unlocked), gap


def after(*looks, after_outage=False):
    suspicions = []
    for peer, gap in looks:
        suspicions = suspect(suspicions, [peer], gap, after_outage=after_outage)
    return suspicions[0]


def test_a_lock_that_stays_free_means_a_dead_worker():
    free = look(unlocked=True)
    assert not after(look(), free, free).is_lost
    assert after(look(), free, free, free).is_dead


def test_a_worker_that_takes_its_lock_again_starts_afresh():
    free = look(unlocked=True)
    assert not after(free, free, look(), free, free).is_lost


def test_a_lease_runs_out_though_the_lock_is_held():
    assert not after(*[look()] * 40).is_lost
    frozen = after(*[look()] * 41)
    assert (frozen.is_lost, frozen.is_dead) == (True, False)


def test_any_renewal_counts_whatever_its_hosts_clock_says():
    assert not after(*[look(renewed_at=-(n // 10)) for n in range(200)]).is_lost


def test_time_in_which_the_observer_could_not_look_is_not_held_against_a_peer():
    assert not after(look(unlocked=True), look(unlocked=True, gap=600)).is_lost


def test_after_an_outage_a_peer_is_judged_only_once_it_has_been_back():
    free = look(unlocked=True)
    assert not after(*[free] * 100, after_outage=True).is_lost
    assert after(free, look(), free, free, free, after_outage=True).is_dead
