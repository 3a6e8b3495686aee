"""Addresses: those that calls take and give back, and ends of different families."""

from socket import AF_INET, AF_INET6

from harness import Link, Observations, Peer, Socket, accept, attempt, case, dial, digest, pattern, talk, warm_up
from last_proof import before_ending


def receive_with_address(sock: Socket) -> object:
    """Two bytes, by recvfrom and by recvmsg, and whose address came with each."""
    (first, sender), (second, *_, source) = sock.recvfrom(1), sock.recvmsg(1)
    return first + second, [address and address == sock.getpeername() for address in (sender, source)]


@case(over="tcp tcp6 unix")
def sender_address(link: Link) -> Observations:
    """A receive names no sender on TCP, and on a Unix stream the sender if it is bound."""
    sock, peer = link.busy()
    peer.send(b"in")
    yield "at the accepted end", receive_with_address(sock)
    sock.sendall(b"to")
    yield "at the connecting end", peer.call(receive_with_address)


@case()
def send_to_an_address(link: Link) -> Observations:
    """On a connected socket TCP ignores the address given to sendto, and a Unix stream refuses it."""
    sock, peer = link.busy()
    yield "sendto", attempt(sock.sendto, b"addressed", sock.getsockname())
    before_ending(sock, peer)
    sock.close()
    yield "peer reads", peer.read()


@case(over="tcp6", each={"client": (AF_INET, AF_INET6), "server": (AF_INET6, AF_INET), "both": (AF_INET6, AF_INET6)})
def mapped_ipv4_at(link: Link, families: tuple[int, int]) -> Observations:
    """An IPv4 connection is promoted when either end, or both, sees it through an IPv6 socket."""
    (listening, dialling), hosts = families, {int(AF_INET): "127.0.0.1", int(AF_INET6): "::ffff:127.0.0.1"}
    listener = Socket(listening)
    listener.bind((hosts[listening], 0))
    listener.listen()
    peer = Peer.holding(lambda: dial(dialling, (hosts[dialling], listener.getsockname()[1])))
    sock = accept(listener)
    warm_up(sock, peer)
    yield "names", (sock.getpeername()[0], peer.call(Socket.getpeername)[0])
    yield "talks", talk(sock, peer)
    sock.sendall(pattern(5000))
    before_ending(sock, peer)
    sock.close()
    yield "peer reads", digest(peer.read())
