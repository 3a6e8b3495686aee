"""The echo program on asyncio's streams."""

import asyncio
import sys

from echo_common import finish, pieces


async def echo(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    while piece := await reader.read(1 << 16):
        writer.write(piece)
        await writer.drain()
    writer.close()


async def server(port: str) -> None:
    await (await asyncio.start_server(echo, "127.0.0.1", port)).serve_forever()


async def client(port: str, source: str, target: str) -> None:
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    echoes = []
    for piece in pieces(source):
        writer.write(piece)
        echoes.append(await reader.readexactly(len(piece)))
    finish(target, echoes)


async def main() -> None:
    role, *arguments = sys.argv[1:]
    await (server(*arguments) if role == "server" else client(*arguments))


if __name__ == "__main__":
    asyncio.run(main())
