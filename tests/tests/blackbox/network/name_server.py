"""Runs a command with a mock as the host's only name server.

This must run as root of new network and mount namespaces. The arguments are a file, to which each
query's name and type are written, and the command.
"""

import fcntl
import socket
import struct
import subprocess
import sys
import tempfile
import threading

SIOCSIFFLAGS = 0x8914
MX, TXT, SRV = 15, 16, 33
TARGET = b"\5node1\4test\0"
RECORDS = {
    ("_db._tcp.cluster.test", SRV): [struct.pack("!HHH", 0, 5, 27017) + TARGET],
    ("cluster.test", MX): [struct.pack("!H", 10) + TARGET],
    ("cluster.test", TXT): [b"\x0ereplicaSet=rs0"],
    ("large.test", TXT): [b"\xc8" + letter * 200 for letter in (b"a", b"b", b"c", b"d")],
}


def answer(query, limit):
    labels, end = [], 12
    while query[end]:
        labels.append(query[end + 1 : end + 1 + query[end]].decode())
        end += 1 + query[end]
    key = ".".join(labels), int.from_bytes(query[end + 1 : end + 3], "big")
    with open(sys.argv[1], "a") as log:
        print(*key, file=log)

    def reply(flags, records):
        head = query[:2] + struct.pack("!5H", flags, 1, len(records), 0, 0) + query[12 : end + 5]
        return head + b"".join(b"\xc0\x0c" + struct.pack("!HHIH", key[1], 1, 60, len(data)) + data for data in records)

    if key not in RECORDS:
        return reply(0x8183, [])
    whole = reply(0x8180, RECORDS[key])
    return whole if len(whole) <= limit else reply(0x8380, [])


def serve_udp(server):
    while True:
        query, client = server.recvfrom(512)
        server.sendto(answer(query, 512), client)


def serve_tcp(server):
    while True:
        with server.accept()[0] as client:
            length = int.from_bytes(client.recv(2, socket.MSG_WAITALL), "big")
            reply = answer(client.recv(length, socket.MSG_WAITALL), 65535)
            client.sendall(struct.pack("!H", len(reply)) + reply)


def main():
    udp = socket.socket(type=socket.SOCK_DGRAM)
    fcntl.ioctl(udp, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", 1))
    udp.bind(("127.0.0.1", 53))
    tcp = socket.create_server(("127.0.0.1", 53))
    for serve, server in (serve_udp, udp), (serve_tcp, tcp):
        threading.Thread(target=serve, args=[server], daemon=True).start()
    with tempfile.NamedTemporaryFile("w") as settings:
        print("nameserver 127.0.0.1\nsearch corp.test", file=settings, flush=True)
        subprocess.run(["mount", "--bind", settings.name, "/etc/resolv.conf"], check=True)
        sys.exit(subprocess.call(sys.argv[2:]))


main()
