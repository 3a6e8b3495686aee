"""Addresses: those that calls take and give back, and ends of different families."""

import shutil
import subprocess
import time
from socket import AF_INET, AF_INET6, IPPROTO_MPTCP, SO_BINDTODEVICE, SOCK_STREAM, SOL_SOCKET

from harness import (PAUSE, Link, Observations, Peer, Socket, accept, attempt, c, case, dial, digest, needs, pattern,
                     prompt, talk, warm_up, warm_up_pair)
from last_proof import before_ending

CLONE_NEWNET = 0x40000000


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


def in_a_network_of_its_own() -> None:
    """Move to a network namespace where one device has two addresses of each family."""
    needs("root and ip", shutil.which("ip") is not None and c("unshare", CLONE_NEWNET) == 0)
    steps = ["link set lo up", "link add wire type veth", "link set wire up", "link set veth0 up",
             *(f"address add {host}/24 dev wire" for host in ("192.0.2.1", "192.0.2.2")),
             *(f"address add {host}/64 dev wire nodad" for host in ("2001:db8::1", "2001:db8::2"))]
    subprocess.run(["ip", "-batch", "-"], input="\n".join(steps), text=True, check=True)
    # Even with `nodad`, a kernel worker adds an IPv6 address's local route, after the command has returned.
    while subprocess.check_output(["ip", "-6", "route", "show", "table", "local"]).count(b"local 2001:db8::") < 2:
        time.sleep(PAUSE)


def connect(listener: Socket, client: Socket, server_host: str, client_host: str) -> Observations:
    listener.bind((server_host, 0))
    listener.listen()
    client.bind((client_host, 0))
    client.connect(listener.getsockname())
    server = accept(listener)
    warm_up_pair(prompt(client), server)
    yield "addresses", (server.getsockname()[0], server.getpeername()[0])


@case(over="tcp", each={"ipv4": (AF_INET, "192.0.2."), "ipv6": (AF_INET6, "2001:db8::")})
def two_local_addresses(_link: Link, network: tuple[int, str]) -> Observations:
    """A connection between two of the host's own addresses is promoted."""
    in_a_network_of_its_own()
    family, prefix = network
    yield from connect(Socket(family), Socket(family), f"{prefix}1", f"{prefix}2")


@case(over="tcp", each={f"{end}_on_{device}": (ends, device, host)
                        for end, ends in {"client": [1], "listener": [0], "both": [0, 1]}.items()
                        for device, host in {"lo": "127.0.0.1", "wire": "192.0.2.1"}.items()})
def bound_to_a_device(_link: Link, binding: tuple[list[int], str, str]) -> Observations:
    """A connection is promoted although SO_BINDTODEVICE is set."""
    in_a_network_of_its_own()
    (bound, device, host), sockets = binding, (Socket(), Socket())
    for end in bound:
        sockets[end].setsockopt(SOL_SOCKET, SO_BINDTODEVICE, device.encode())
    yield from connect(*sockets, host, host)


@case(over="tcp")
def multipath_listener(_link: Link) -> Observations:
    """A plain client of an MPTCP listener, as Go's are, is promoted."""
    listener = attempt(Socket, AF_INET, SOCK_STREAM, IPPROTO_MPTCP)
    needs("MPTCP", isinstance(listener, Socket))
    yield from connect(listener, Socket(), "127.0.0.1", "127.0.0.1")
