"""The echo program on blocking sockets. It speaks TLS if TLS_FOLDER names a certificate.pem and key.pem."""

import os
import socket
import ssl
import sys
from threading import Thread

from echo_common import finish, pieces

role, where, *files = sys.argv[1:]
family, address = (socket.AF_INET, ("127.0.0.1", int(where))) if where.isdigit() else (socket.AF_UNIX, where)


def secure(sock: socket.socket) -> socket.socket:
    if not (folder := os.environ.get("TLS_FOLDER")):
        return sock
    if role == "client":
        trust = ssl.create_default_context(cafile=f"{folder}/certificate.pem")
        return trust.wrap_socket(sock, server_hostname="localhost")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(f"{folder}/certificate.pem", f"{folder}/key.pem")
    return context.wrap_socket(sock, server_side=True)


def echo(accepted: socket.socket) -> None:
    with secure(accepted) as sock:
        while piece := sock.recv(1 << 16):
            sock.sendall(piece)


def server() -> None:
    with socket.create_server(address, family=family) as listener:
        while True:
            Thread(target=echo, args=(listener.accept()[0],)).start()


def client(source: str, target: str) -> None:
    connection = socket.socket(family)
    connection.connect(address)
    with secure(connection) as sock, sock.makefile("rb") as replies:
        echoes = []
        for piece in pieces(source):
            sock.sendall(piece)
            echoes.append(replies.read(len(piece)))
        finish(target, echoes)


if role == "server":
    server()
else:
    client(*files)
