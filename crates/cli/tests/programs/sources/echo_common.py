"""What the Python echo programs share. Their command line is described in ../echo.rs."""

import sys
from collections.abc import Iterator
from pathlib import Path


def pieces(file: str) -> Iterator[bytes]:
    data, offset = Path(file).read_bytes(), 0
    while piece := data[offset:offset + 1 + offset % 4099]:
        yield piece
        offset += len(piece)


def finish(file: str, echoes: list[bytes]) -> None:
    Path(file).write_bytes(b"".join(echoes))
    print("done", flush=True)
    sys.stdin.read()
