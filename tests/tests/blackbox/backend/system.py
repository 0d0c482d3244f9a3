"""Uses the guest's interface, devices and limits, as an ordinary user. Prints what it finds."""

import ctypes
import fcntl
import os
import socket
import struct
import subprocess
import sys

TUNSETIFF = 0x400454CA
IFF_TUN_WITHOUT_HEADER = 0x1001


def shell(script):
    return subprocess.check_output(script, shell=True, text=True).strip()


def tun():
    """Sends a datagram into a TUN device, and reads the packet. This needs root."""
    device = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(device, TUNSETIFF, struct.pack("16sH22x", b"tun7", IFF_TUN_WITHOUT_HEADER))
    shell("ip address add 192.0.2.1/24 dev tun7 && ip link set tun7 up")
    socket.socket(type=socket.SOCK_DGRAM).sendto(b"tunnelled", ("192.0.2.2", 9))
    while not os.read(device, 2000).endswith(b"tunnelled"):
        pass
    print("tun")


def program_32():
    """Returns a static i386 program that exits with 42."""
    base = 0x8048000
    code = b"\xb8\x01\0\0\0\xbb\x2a\0\0\0\xcd\x80"
    size = 52 + 32 + len(code)
    header = struct.pack("<16sHHIIIIIHHH6x", b"\x7fELF\1\1\1", 2, 3, 1, base + 84, 52, 0, 0, 52, 32, 1)
    return header + struct.pack("<8I", 1, 0, base, base, size, size, 5, 4096) + code


def watch_directories(count):
    libc = ctypes.CDLL(None)
    events = libc.inotify_init()
    watched = 0
    for number in range(count):
        path = b"/dev/shm/%d" % number
        os.mkdir(path)
        watched += libc.inotify_add_watch(events, path, 0x100) > 0
    return watched


def main():
    print(shell("hostname -I"), shell("ip route show default"), sep="\n")
    with open("/proc/net/route") as routes:
        print([line.split()[0] for line in routes if line.split()[1] == "00000000"])
    print("watches", watch_directories(20_000))
    print("maps", shell("cat /proc/sys/vm/max_map_count"))
    socket.socket(type=socket.SOCK_DGRAM, proto=socket.IPPROTO_ICMP).close()
    for path in "/dev/net/tun", "/dev/fuse":
        os.close(os.open(path, os.O_RDWR))

    with open("/tmp/program", "wb") as file:
        file.write(program_32())
    print("32-bit", shell("chmod +x /tmp/program; /tmp/program || echo $?"))
    loop = "echo looped >/tmp/disk; truncate -s 1M /tmp/disk; head -1 $(losetup -f --show /tmp/disk)"
    print(shell(f"sudo sh -ec '{loop}; python3 -S {__file__} tun'"))
    print(shell("cat /etc/machine-id"))


tun() if sys.argv[1:] == ["tun"] else main()
