"""A client whose server is a worker of its own, behind a multiprocessing Pipe.

The arguments are the start method, and how many requests the first worker answers. Beside the commands of
handover_client.py there is `restart`, which replaces the worker and prints the new one's pid.
"""

import itertools
import multiprocessing
import signal
import sys
from multiprocessing.connection import Connection

from handover_client import Client, message


def work(pipe: Connection, requests: int | None) -> None:
    for _ in itertools.islice(itertools.count(), requests):
        pipe.send_bytes(pipe.recv_bytes())
    signal.pause()


class PipeClient(Client):
    def __init__(self, method: str, requests: int) -> None:
        super().__init__()
        self.context = multiprocessing.get_context(method)
        self.near, self.far = self.context.Pipe()
        self.start_worker(requests)

    def start_worker(self, requests: int | None) -> None:
        self.worker = self.context.Process(target=work, args=(self.far, requests), daemon=True)
        self.worker.start()

    def restart(self) -> int | None:
        self.worker.terminate()
        self.worker.join()
        self.start_worker(None)
        return self.worker.pid

    def request(self, number: int) -> None:
        self.near.send_bytes(message(number))

    def check_answer(self, number: int) -> None:
        answer = self.near.recv_bytes()
        assert answer == message(number), f"request {number} brought back {answer!r}"


if __name__ == "__main__":
    PipeClient(sys.argv[1], int(sys.argv[2])).obey()
