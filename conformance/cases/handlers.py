"""Signal handlers that arrive inside a call, and those that leave one in unusual ways."""

import errno
import resource
import signal
from select import POLLRDHUP

from harness import Link, Observations, case, echo, library, once, talk, woken
from last_proof import before_ending

WAITS = {"recv": 0, "poll": 1}


@case(over="unix", each={"sigaction": (False, None), "syscall": (True, None), "few_places": (False, 4)})
def real_time_storm_with(link: Link, setting: tuple[bool, int | None]) -> Observations:
    """Queued signals come in order, between calls, with their own mask and stack, even when the queue is full."""
    (near, far), (raw, places) = link.busy_pair(), setting
    if places:
        resource.setrlimit(resource.RLIMIT_SIGPENDING, (places, resource.getrlimit(resource.RLIMIT_SIGPENDING)[1]))
    yield "wrong", library().talk_in_a_real_time_storm(near.fileno(), far.fileno(), 8000, raw)


@case(over="unix")
def real_time_bursts(link: Link) -> Observations:
    """Each signal's queue keeps its order, though the kernel delivers several different ones together."""
    near, far = link.busy_pair()
    yield "out of turn", library().talk_in_real_time_bursts(near.fileno(), far.fileno(), 40)


@case(each=WAITS)
def jump_from_a_local_stack_out_of(link: Link, polls: int) -> Observations:
    """A jump ends the call if it leaves the handler, and only then, though the alternate stack lies above the call."""
    sock, peer = link.busy()
    for leaves in 0, 1:
        yield f"leaves {leaves}", library().jump_on_a_local_stack(sock.fileno(), polls, leaves)
        yield "woken", woken(sock, peer)
    before_ending(sock, peer)
    sock.close()
    yield "peer sees", peer.call(once, POLLRDHUP)


@case(each=WAITS)
def cancellation_type_after_a_jump_out_of(link: Link, polls: int) -> Observations:
    """Cancellation is still asynchronous after a handler has jumped out of a call."""
    sock, peer = link.busy()
    yield "asynchronous", library().jump_under_asynchronous_cancellation(sock.fileno(), polls)
    yield "talks", talk(sock, peer)


@case(each=WAITS)
def handler_switches_context_in(link: Link, polls: int) -> Observations:
    """A socket can be used while a handler has switched away from a call on it, and that call can be resumed."""
    sock, peer = link.busy()
    library().preempt_a_blocked_coroutine(sock.fileno(), polls)
    yield "meanwhile", (talk(sock, peer), woken(sock, peer))
    yield "resumed", errno.errorcode.get(library().resume_the_coroutine())
    yield "afterwards", (talk(sock, peer), woken(sock, peer))
    before_ending(sock, peer)
    sock.close()
    yield "peer sees", peer.call(once, POLLRDHUP)


@case(each=WAITS)
def handler_switches_context_for_good_in(link: Link, polls: int) -> Observations:
    """A thread can end after it has freed the stack of a call that a handler switched away from."""
    sock, peer = link.busy()
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGALRM])
    yield "thread", library().discard_a_blocked_coroutine(sock.fileno(), polls)
    yield "afterwards", (talk(sock, peer), woken(sock, peer))


@case(each=WAITS)
def handler_forks_and_the_child_closes_in(link: Link, polls: int) -> Observations:
    """The child of a handler may close the socket, and then return to the call that was blocked on it."""
    sock, peer = link.busy()
    yield "child", library().fork_in_a_handler(sock.fileno(), polls, True)
    yield "talks", (talk(sock, peer), woken(sock, peer))


@case(each=WAITS)
def handler_forks_and_the_child_reads_after(link: Link, polls: int) -> Observations:
    """The child of a handler may return to the call that was blocked, and go on using the socket."""
    sock, peer = link.busy()
    with peer.soon(echo, 1, delay=0):
        yield "child", library().fork_in_a_handler(sock.fileno(), polls, False)
    yield "talks", (talk(sock, peer), woken(sock, peer))
