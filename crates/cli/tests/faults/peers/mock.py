"""A peer without tollfree that speaks the handshake protocol itself, one step at a time and not always honestly."""

import fcntl
import os
import socket
import struct
import sys

from peer import HEADER_SIZE, Stream

HELLO = struct.Struct("8sIIIII8s")  # the last three are the doorbell's key and a party
FILE_SIZE = HEADER_SIZE + 2 * (256 << 10)
FIXED_SIZE = fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW
FILES = {
    "sound": (FILE_SIZE, FIXED_SIZE),
    "unsealed": (FILE_SIZE, 0),
    "shrinkable": (FILE_SIZE, fcntl.F_SEAL_GROW),
    "unwritable": (FILE_SIZE, FIXED_SIZE | fcntl.F_SEAL_WRITE),
    "empty": (0, FIXED_SIZE),
    "short": (FILE_SIZE - HEADER_SIZE, FIXED_SIZE),
    "long": (FILE_SIZE + HEADER_SIZE, FIXED_SIZE),
}


class Mock(Stream):
    def pose(self, near, far):
        """Acts as the end with the inode `near`."""
        self.inodes = (near, far)
        self.name = f"\0tollfree/{min(near, far)}/{max(near, far)}"

    def change_user(self, user):
        os.setgid(user)
        os.setuid(user)

    def listen_for_handshake(self):
        self.handshake_listener = socket.socket(socket.AF_UNIX)
        self.handshake_listener.bind(self.name)
        self.handshake_listener.listen()

    def accept_handshake(self):
        self.handshake = self.handshake_listener.accept()[0]

    def connect_handshake(self):
        self.handshake = socket.socket(socket.AF_UNIX)
        self.handshake.connect(self.name)

    def offer(self, version=4, kind="sound", length=HELLO.size):
        size, seals = FILES[kind]
        self.file = os.memfd_create("mock-ring", os.MFD_ALLOW_SEALING)
        os.ftruncate(self.file, size)
        fcntl.fcntl(self.file, fcntl.F_ADD_SEALS, seals)
        hello = HELLO.pack(b"tollfree", version, *self.inodes, 1, 0, bytes(8))
        socket.send_fds(self.handshake, [hello[:length]], [self.file])

    def read_hello(self):
        """Answers with what comes on the handshake socket."""
        try:
            data, files, _, _ = socket.recv_fds(self.handshake, HELLO.size, 4)
        except ConnectionResetError:
            data, files = b"", []
        if not data and not files:
            return "nothing"
        magic, version, far, near, *_ = HELLO.unpack(data)
        assert (magic, (near, far)) == (b"tollfree", self.inodes)
        return f"version {version} with {len(files)} file"

    def close_handshake(self):
        self.handshake.close()
        self.handshake_listener.close()

    def inspect_offer(self):
        """An end that maps the memory says so in its header."""
        return "used" if any(os.pread(self.file, HEADER_SIZE, 0)) else "untouched"


Mock(sys.argv[1]).serve()
