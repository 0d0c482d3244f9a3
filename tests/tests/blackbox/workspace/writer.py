"""Writes to the SQLite databases `delete.db` and `wal.db` until its input ends.

Usage: writer.py NAME PAUSE

Each database gets a process of its own, which sleeps for about PAUSE seconds between transactions, and
longer if they are slow. It prints `DATABASE NAME NUMBER` for each row whose commit has returned. Any
error but "database is locked" ends the program.
"""

import os
import random
import select
import sqlite3
import sys
import time

name, pause = sys.argv[1], float(sys.argv[2])


def has_ended(seconds):
    return select.select([0], [], [], random.uniform(0, 2 * seconds))[0]


def insert(db, number):
    db.execute("begin immediate")
    # A stale read shows as a wrong count, and a lost commit as a wrong count or a missing row.
    (count,) = db.execute("select count from total").fetchone()
    (last,) = db.execute("select coalesce(max(id), 0) from rows").fetchone()
    assert count == last, (count, last)
    db.execute("insert into rows values (null, ?, ?, randomblob(?))", (name, number, random.randrange(6000)))
    db.execute("update total set count = ?", (count + 1,))
    db.execute("commit")


def write(mode):
    number = 0
    # Only one side at a time can have a WAL database open, so its connections are short.
    while not has_ended(pause * (6 if mode == "wal" else 1)):
        db = sqlite3.connect(f"{mode}.db", timeout=2, isolation_level=None)
        try:
            db.execute(f"pragma mmap_size = {random.choice([0, 1 << 30])}")
            for _ in range(random.randrange(1, 4 if mode == "wal" else 40)):
                start = time.monotonic()
                insert(db, number)
                os.write(1, f"{mode} {name} {number}\n".encode())
                number += 1
                if has_ended(0 if mode == "wal" else max(pause, 2 * (time.monotonic() - start))):
                    break
        except sqlite3.OperationalError as error:
            if str(error) != "database is locked":
                raise
        db.close()


child = os.fork()
write("wal" if child else "delete")
if child:
    sys.exit(os.wait()[1] != 0)
