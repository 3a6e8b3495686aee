"""A peer without tollfree that speaks the rendezvous protocol itself, one step at a time and not always honestly."""

import fcntl
import os
import socket
import struct
import sys

from peer import PAGE, Stream

HELLO = struct.Struct("8sIII")
REGION_SIZE = PAGE + 2 * (256 << 10)
FIXED_SIZE = fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW
FILES = {
    "sound": (REGION_SIZE, FIXED_SIZE),
    "unsealed": (REGION_SIZE, 0),
    "shrinkable": (REGION_SIZE, fcntl.F_SEAL_GROW),
    "unwritable": (REGION_SIZE, FIXED_SIZE | fcntl.F_SEAL_WRITE),
    "empty": (0, FIXED_SIZE),
    "short": (REGION_SIZE - PAGE, FIXED_SIZE),
    "long": (REGION_SIZE + PAGE, FIXED_SIZE),
}


class Mock(Stream):
    def pose(self, near, far):
        """Acts as the end with the inode `near`."""
        self.inodes = (near, far)
        self.name = f"\0tollfree/{min(near, far)}/{max(near, far)}"

    def change_user(self, user):
        os.setgid(user)
        os.setuid(user)

    def take_name(self):
        self.door = socket.socket(socket.AF_UNIX)
        self.door.bind(self.name)
        self.door.listen()

    def pick_up(self):
        self.bell = self.door.accept()[0]

    def call(self):
        self.bell = socket.socket(socket.AF_UNIX)
        self.bell.connect(self.name)

    def offer(self, version=2, kind="sound", length=HELLO.size):
        size, seals = FILES[kind]
        self.file = os.memfd_create("mock-ring", os.MFD_ALLOW_SEALING)
        os.ftruncate(self.file, size)
        fcntl.fcntl(self.file, fcntl.F_ADD_SEALS, seals)
        socket.send_fds(self.bell, [HELLO.pack(b"tollfree", version, *self.inodes)[:length]], [self.file])

    def hear(self):
        """Answers with what comes on the side socket."""
        try:
            data, files, _, _ = socket.recv_fds(self.bell, HELLO.size, 4)
        except ConnectionResetError:
            data, files = b"", []
        if not data and not files:
            return "nothing"
        magic, version, far, near = HELLO.unpack(data)
        assert (magic, (near, far)) == (b"tollfree", self.inodes)
        return f"version {version} with {len(files)} file"

    def hang_up(self):
        self.bell.close()

    def inspect_offer(self):
        """An end that maps the memory says so in its first page."""
        return "used" if any(os.pread(self.file, PAGE, 0)) else "untouched"


Mock(sys.argv[1]).serve()
