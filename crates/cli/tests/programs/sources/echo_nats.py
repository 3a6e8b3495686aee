"""The echo client on nats-py: each piece is a request, which a second connection answers by way of the server."""

import asyncio
import sys

import nats
from echo_common import finish, pieces


async def client(port: str, source: str, target: str) -> None:
    asker, answerer = [await nats.connect(f"nats://127.0.0.1:{port}", allow_reconnect=False) for _ in range(2)]

    async def answer(request: nats.aio.msg.Msg) -> None:
        await request.respond(request.data)

    await answerer.subscribe("echo", cb=answer)
    await answerer.flush(timeout=100)
    finish(target, [(await asker.request("echo", piece, timeout=100)).data for piece in pieces(source)])


asyncio.run(client(*sys.argv[2:]))
