"""A link between two new TUN devices, `near` and `far`, that holds each packet back: link.py MICROSECONDS"""

import collections
import errno
import fcntl
import os
import select
import struct
import sys
import time

TUNSETIFF, IFF_TUN, IFF_NO_PI = 0x400454CA, 0x0001, 0x1000


def device(name):
    fd = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(fd, TUNSETIFF, struct.pack("16sH22x", name, IFF_TUN | IFF_NO_PI))
    return fd


near, far, delay = device(b"near"), device(b"far"), int(sys.argv[1]) / 1e6
print("ready", flush=True)
in_flight = collections.deque()
while True:
    timeout = max(0, in_flight[0][0] - time.monotonic()) if in_flight else None
    for fd in select.select([near, far], [], [], timeout)[0]:
        in_flight.append((time.monotonic() + delay, far if fd == near else near, os.read(fd, 65536)))
    while in_flight and in_flight[0][0] <= time.monotonic():
        try:
            os.write(*in_flight.popleft()[1:])
        except OSError as error:
            # The other device is not up yet.
            if error.errno != errno.EIO:
                raise
