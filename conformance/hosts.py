"""Two hosts for a run of the suite: network namespaces on one link, each with a gateway and a folder of its own."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from harness import ADDRESSES, FAR_HOST, FOLDERS

PORT = 7400


@contextmanager
def running(command: list[str], awaited: str) -> Iterator[int]:
    """Start a process, wait for a line of its output, and give its id."""
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout
            if not any(awaited in line for line in process.stdout):
                sys.exit(f"check: this has failed: {' '.join(command)}")
            yield process.pid
        finally:
            process.terminate()


def inside(host: int) -> list[str]:
    return ["nsenter", "--net", "--mount", f"--wd={os.getcwd()}", "--target", str(host)]


@contextmanager
def two_hosts(command: str) -> Iterator[list[str]]:
    """Make them, with this `tollfree` for their gateways. Gives what starts a case on the first. It takes root."""
    with tempfile.TemporaryDirectory(dir="/dev/shm") as root, ExitStack() as stack:
        # A forked peer keeps its parent's settings, so one path names a different folder on each host.
        meeting, folders = f"{root}/meet", [f"{root}/near", f"{root}/far"]
        for folder in (meeting, *folders):
            os.mkdir(folder)
            os.chmod(folder, 0o1777)
        os.chmod(root, 0o755)
        script = 'ip link set lo up && mount --bind "$0" "$1" && echo made && exec sleep infinity'
        unshare = ["unshare", "--net", "--mount", "sh", "-c", script]
        hosts = [stack.enter_context(running([*unshare, folder, meeting], "made")) for folder in folders]
        link = ["ip", "link", "add", "link0", "type", "veth", "peer", "name", "link0", "netns", str(hosts[1])]
        subprocess.run([*inside(hosts[0]), *link], check=True)
        for host, address in zip(hosts, ADDRESSES, strict=True):
            script = f"ip address add {address}/24 dev link0 && ip link set link0 up"
            subprocess.run([*inside(host), "sh", "-c", script], check=True)
        settings = ["env", f"TOLLFREE_RENDEZVOUS={meeting}"]
        # The lower address dials, so its gateway starts last.
        for end, awaited in ((1, "gateway listening"), (0, "linked to")):
            gateway = [f"TOLLFREE_SECRET={root}", command, "gateway", "--always",
                       "--listen", f"{ADDRESSES[end]}:{PORT}", "--peer", f"{ADDRESSES[1 - end]}:{PORT}"]
            stack.enter_context(running([*inside(hosts[end]), *settings, *gateway], awaited))
        yield [*inside(hosts[0]), *settings, f"{FAR_HOST}={hosts[1]}", f"{FOLDERS}={os.pathsep.join(folders)}"]
