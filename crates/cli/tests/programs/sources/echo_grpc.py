"""The echo program on grpcio, with a unary call for each piece."""

import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
from echo_common import finish, pieces


def server(address: str) -> None:
    methods = {"Echo": grpc.unary_unary_rpc_method_handler(lambda piece, _context: piece)}
    service = grpc.server(ThreadPoolExecutor(4), [grpc.method_handlers_generic_handler("Test", methods)])
    service.add_insecure_port(address)
    service.start()
    service.wait_for_termination()


def client(address: str, source: str, target: str) -> None:
    with grpc.insecure_channel(address) as channel:
        echo = channel.unary_unary("/Test/Echo")
        finish(target, [echo(piece) for piece in pieces(source)])


role, place, *files = sys.argv[1:]
(server if role == "server" else client)(f"127.0.0.1:{place}" if place.isdigit() else f"unix:{place}", *files)
