"""Checks how file locks behave among processes. Prints the same wherever it runs."""

import errno
import fcntl
import os
import signal
import struct
import time

WRITE_LOCK = struct.pack("hhqqi4x", fcntl.F_WRLCK, 0, 0, 0, 0)
FAMILIES = {
    "flock": lambda fd, wait: fcntl.flock(fd, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB)),
    "posix": lambda fd, wait: fcntl.fcntl(fd, fcntl.F_SETLKW if wait else fcntl.F_SETLK, WRITE_LOCK),
    "ofd": lambda fd, wait: fcntl.fcntl(fd, fcntl.F_OFD_SETLKW if wait else fcntl.F_OFD_SETLK, WRITE_LOCK),
}


def outcome(action, *arguments):
    """Returns 0, or the errno with which the action fails."""
    try:
        action(*arguments)
    except OSError as error:
        return error.errno
    return 0


def start(action, *arguments):
    """Runs the action in a child, whose exit code is its outcome."""
    child = os.fork()
    if child == 0:
        os._exit(outcome(action, *arguments))
    return child


def finish(child):
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return errno.errorcode.get(code, code)


def lock_anew(lock, name, wait):
    lock(os.open(name, os.O_RDWR), wait)


def time_out(lock, name):
    def give_up(*_):
        raise OSError(errno.ETIME, "")

    signal.signal(signal.SIGALRM, give_up)
    signal.setitimer(signal.ITIMER_REAL, 0.2)
    lock_anew(lock, name, True)


def wait_through_signals(lock, name):
    signal.signal(signal.SIGALRM, lambda *_: None)
    signal.siginterrupt(signal.SIGALRM, False)
    signal.setitimer(signal.ITIMER_REAL, 0.1, 0.1)
    lock_anew(lock, name, True)


def without(fd, action, *arguments):
    os.close(fd)
    action(*arguments)


for family, lock in FAMILIES.items():
    for mode in ["O_RDWR", "O_WRONLY"]:
        name = f"{family}-{mode}"
        fd = os.open(name, getattr(os, mode) | os.O_CREAT)
        lock(fd, False)
        busy = finish(start(lock_anew, lock, name, False))
        patient = start(without, fd, wait_through_signals, lock, name)
        killed = start(without, fd, lock_anew, lock, name, True)
        timed_out = finish(start(time_out, lock, name))
        os.kill(killed, signal.SIGKILL)
        killed = finish(killed)

        # A child keeps a copy of the descriptor. That keeps every lock but a POSIX one.
        heir = start(signal.pause)
        os.close(fd)
        if family == "posix":
            patient = finish(patient)
        inherited = finish(start(lock_anew, lock, name, False))
        os.kill(heir, signal.SIGKILL)
        finish(heir)
        if family != "posix":
            patient = finish(patient)
        print(name, busy, timed_out, killed, inherited, patient)


def lock_bytes(fd, first, second, ready, go):
    fcntl.lockf(fd, fcntl.LOCK_EX, 1, first)
    os.write(ready, b"x")
    os.read(go, 1)
    fcntl.lockf(fd, fcntl.LOCK_EX, 1, second)


fd = os.open("ranges", os.O_RDWR | os.O_CREAT)
ready, go = os.pipe(), os.pipe()
children = []
for first in [0, 1]:
    children.append(start(lock_bytes, fd, first, 1 - first, ready[1], go[0]))
    os.read(ready[0], 1)
asked = struct.pack("hhqqi4x", fcntl.F_RDLCK, 0, 1, 5, 0)
*found, holder = struct.unpack("hhqqi4x", fcntl.fcntl(fd, fcntl.F_GETLK, asked))
print("found", *found, holder == children[1])
os.write(go[1], b"xx")
print("deadlock", sorted(map(str, map(finish, children))))

# More processes wait than any transport has threads or connections.
fcntl.flock(fd, fcntl.LOCK_EX)
waiters = [start(lock_anew, FAMILIES["flock"], "ranges", True) for _ in range(24)]
time.sleep(0.5)
print("listed", len(os.listdir(".")))
fcntl.flock(fd, fcntl.LOCK_UN)
print("waiters", set(map(finish, waiters)))
