"""A process that sees two rendezvous folders and holds no end of any connection: stranger.py MANNER FOLDER FOLDER

It lists both folders. It calls each name that appears in one, and squats on that name in the other.

  forward  passes every message and descriptor on between its two meetings
  forge    makes up all the messages of a proof, with a verdict in its own favour, and offers a descriptor
  replay   forwards once, and from then on repeats what each side said then
  link     only plants a symbolic or a hard link to the name

For each line of input it prints how many tries it has made, and how often an end sent it a descriptor or a verdict.
"""

import contextlib
import hashlib
import os
import select
import socket
import struct
import sys
import threading
import time

TICK, GREETING, NONCE, REPORT = 1 << 13, 52, 84, 472
CALLER, LISTENER = 0, 1

manner, folders = sys.argv[1], sys.argv[2:]
tries, believed, recorded = [], [], {}


def forged(side, name):
    """All that one side says. The time is within the write that a TCP name speaks of, more often than not."""
    if "unix" in name:
        return b"tollfree" + struct.pack("I", 1)
    nonce, moment = os.urandom(32), (int(name.rsplit("-", 1)[1]) + 1) * TICK
    greeting = b"tollfree" + struct.pack("III", 1, 0, moment % 2**32) + hashlib.sha256(bytes([side]) + nonce).digest()
    return greeting + nonce + struct.pack("I", 32) + os.urandom(384) + struct.pack("I", 1)


def play(meeting, side, name):
    """Says all at once, and listens until the end hangs up."""
    words = forged(side, name)
    if manner == "replay":
        words = recorded[side][:16] + words[16:20] + recorded[side][20:NONCE] + words[NONCE:]
    token = os.open(f"/proc/self/fd/{meeting.fileno()}", os.O_PATH)
    with contextlib.suppress(OSError):
        meeting.sendall(words) if "unix" not in name else socket.send_fds(meeting, [words], [token])
    os.close(token)
    relay({meeting: None})


def relay(meetings):
    """Passes on what each meeting says, to its partner if it has one. Returns all that each said."""
    heard = dict.fromkeys(meetings, b"")
    with contextlib.suppress(OSError):
        while True:
            meeting = select.select(meetings, [], [])[0][0]
            words, fds, *_ = socket.recv_fds(meeting, 4096, 4)
            heard[meeting] += words
            if fds or len(heard[meeting]) > REPORT:
                believed.append(meeting)
            if not words:
                break
            if partner := meetings[meeting]:
                socket.send_fds(partner, [words], fds) if fds else partner.sendall(words)
    tries.append(None)
    return heard


def meddle(name, real, copy):
    if manner == "link":
        (os.symlink if len(tries) % 2 else os.link)(real, copy)
        return tries.append(None)
    with socket.socket(socket.AF_UNIX) as squat, socket.socket(socket.AF_UNIX) as call:
        squat.bind(copy)
        squat.listen()
        forwards = manner == "forward" or (manner == "replay" and not recorded)
        if not forwards:
            call.connect(real)
            threading.Thread(target=play, args=(call, CALLER, name), daemon=True).start()
        while os.path.exists(real) or not forwards:
            if not select.select([squat], [], [], 0.5)[0]:
                continue
            with squat.accept()[0] as caller:
                if not forwards:
                    play(caller, LISTENER, name)
                    continue
                with socket.socket(socket.AF_UNIX) as onward:
                    onward.connect(real)
                    heard = relay({caller: onward, onward: caller})
                    if min(map(len, heard.values())) >= NONCE:
                        recorded.update({CALLER: heard[caller], LISTENER: heard[onward]})


def try_meddling(*arguments):
    # The name may have gone since it was listed.
    with contextlib.suppress(OSError):
        meddle(*arguments)


def watch():
    seen = set()
    while True:
        for here, there in (folders, folders[::-1]):
            for name in set(os.listdir(here)) - seen:
                seen.add(name)
                arguments = (name, f"{here}/{name}", f"{there}/{name}")
                threading.Thread(target=try_meddling, args=arguments, daemon=True).start()
        time.sleep(0.001)


threading.Thread(target=watch, daemon=True).start()
print("ready", flush=True)
for _ in sys.stdin:
    print(len(tries), len(believed), flush=True)
