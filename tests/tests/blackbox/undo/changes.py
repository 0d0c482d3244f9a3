"""Makes seeded random changes in the current directory.

Each line of standard input is a seed and a number of changes. The script prints `began SEED` after
the fifth change that succeeds, since a few change nothing, and `made SEED` after
the last.
"""

import contextlib
import ctypes
import mmap
import os
import random
import shutil
import sys

AT_FDCWD = -100
RENAME_EXCHANGE = 2
LARGE_BYTES = 17 << 20
NAMES = "abcd"
libc = ctypes.CDLL(None, use_errno=True)


def pick():
    """Returns a path that exists more often than not."""
    path = "."
    while True:
        names = sorted(os.listdir(path))
        name = random.choice(names if names and random.random() < 0.7 else NAMES)
        path = os.path.join(path, name)
        if os.path.islink(path) or not os.path.isdir(path) or random.random() < 0.3:
            return path


def open_file(path, flags):
    return open(os.open(path, flags | os.O_RDWR | os.O_NOFOLLOW, 0o644), "r+b", buffering=0)


def data():
    return random.randbytes(random.randrange(1, 9000))


def create(path):
    with open_file(path, os.O_CREAT | os.O_TRUNC) as file:
        file.write(data())


def append(path):
    with open_file(path, os.O_CREAT | os.O_APPEND) as file:
        file.write(data())


def write(path):
    with open_file(path, 0) as file:
        file.seek(random.randrange(os.path.getsize(path) + 100))
        file.write(data())


def write_mapped(path):
    with open_file(path, 0) as file, mmap.mmap(file.fileno(), 0) as mapping:
        for _ in range(3):
            mapping[random.randrange(len(mapping))] = random.randrange(256)


def truncate(path):
    with open_file(path, 0) as file:
        file.truncate(random.choice([0, 100, 70_000, LARGE_BYTES]))


def exchange(path):
    if libc.renameat2(AT_FDCWD, path.encode(), AT_FDCWD, pick().encode(), RENAME_EXCHANGE):
        raise OSError(ctypes.get_errno(), "exchange")


def chmod(path):
    if not os.path.islink(path):
        os.chmod(path, random.choice([0o700, 0o755] if os.path.isdir(path) else [0o600, 0o755]))


def remove(path):
    if os.path.isdir(path) and not os.path.islink(path):
        shutil.rmtree(path)
    else:
        os.unlink(path)


CHANGES = [
    create,
    create,
    append,
    write,
    write_mapped,
    truncate,
    exchange,
    chmod,
    remove,
    os.mkdir,
    lambda path: os.rename(path, pick()),
    lambda path: os.link(pick(), path, follow_symlinks=False),
    lambda path: os.symlink(f"nowhere{random.randrange(100)}", path),
    lambda path: os.utime(path, (0, random.randrange(3)), follow_symlinks=False),
]

for line in sys.stdin:
    seed, count = map(int, line.split())
    random.seed(seed)
    made = 0
    while made < count:
        # Many fail, as they would on the host. An empty file cannot be mapped.
        with contextlib.suppress(OSError, ValueError):
            random.choice(CHANGES)(pick())
            made += 1
            if made == 5:
                print("began", seed, flush=True)
    print("made", seed, flush=True)
