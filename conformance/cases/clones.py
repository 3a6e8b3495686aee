"""Children of vfork and clone, which run in their parent's memory."""

from harness import Link, Observations, case, digest, echo, library, needs, read, talk, warm_up
from last_proof import before_ending

COUNT = 20_000


@case()
def clone_without_thread_storage(link: Link) -> Observations:
    """A child that shares even its parent's thread-local storage writes while the parent reads, and order is kept."""
    sock, peer = link.busy()
    with peer.soon(echo, 4 * COUNT, delay=0):
        yield "faults", library().count_from_a_clone(sock.fileno(), COUNT)
    yield "talks", talk(sock, peer)


@case(also_unread=True)
def closefrom_in_a_vfork_child(link: Link, unread: bytes) -> Observations:
    """Where libc has to close descriptors one by one, a child that does so leaves its parent's connection promoted."""
    sock, peer = link.busy()
    peer.send(unread)
    needs("seccomp", library().remove_close_range() == 0)
    yield "faults", library().close_all_in_a_vfork_child()
    yield "unread", digest(read(sock, len(unread)))
    warm_up(sock, peer)
    before_ending(sock, peer)
    sock.close()
    yield "end", peer.read()


@case()
def handler_just_before_vfork(link: Link) -> Observations:
    """A handler that uses the socket on the way into vfork does not make the child's close count as the parent's."""
    sock, peer = link.busy()
    peer.send(b"pending")
    yield "faults", library().vfork_among_alarms(sock.fileno(), 1000)
    yield "unread", read(sock, 7)
    warm_up(sock, peer)
