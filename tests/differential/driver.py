"""Runs the cases of a differential test, on the host or in a guest.

Reads one line of JSON with the cases, and writes one line of JSON for each result. A case that
calls `meanwhile` makes this write a line that asks for the host's script, and wait for a reply.
"""

import json
import os
import select
import signal
import sys
import tempfile
import time
import traceback

REQUEST_FD = 198
REPLY_FD = 199
PRELUDE = f"meanwhile() {{ echo >&{REQUEST_FD}; read -r <&{REPLY_FD}; }}\n"


def meanwhile():
    os.write(REQUEST_FD, b"\n")
    os.read(REPLY_FD, 1)


def send(message):
    print(json.dumps(message), flush=True)


def become_case(case, output, request, reply):
    """Runs in the child, and never returns."""
    code = 1
    try:
        os.setsid()
        os.chdir(case["name"])
        os.environ["PWD"] = os.getcwd()
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(output, 1)
        os.dup2(output, 2)
        os.dup2(request, REQUEST_FD)
        os.dup2(reply, REPLY_FD)
        if case["python"] is None:
            for number in signal.SIGPIPE, signal.SIGXFSZ:
                signal.signal(number, signal.SIG_DFL)
            os.execvp("bash", ["bash", "-ec", PRELUDE + case["run"]])
        exec(case["python"], {"meanwhile": meanwhile, "os": os})  # noqa: S102
        code = 0
    except SystemExit as stop:
        code = stop.code or 0
    except BaseException:  # noqa: BLE001
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(code)


def run_case(case, timeout):
    request_in, request_out = os.pipe()
    reply_in, reply_out = os.pipe()
    with tempfile.TemporaryFile() as output:
        pid = os.fork()
        if pid == 0:
            become_case(case, output.fileno(), request_out, reply_in)
        ended = os.pidfd_open(pid)
        deadline = time.monotonic() + timeout
        while True:
            left = max(0, deadline - time.monotonic())
            ready = select.select([ended, request_in], [], [], left)[0]
            if request_in not in ready:
                break
            os.read(request_in, 1)
            send({"meanwhile": case["name"]})
            sys.stdin.readline()
            os.write(reply_out, b"\n")
        os.killpg(pid, signal.SIGKILL)
        code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        for descriptor in ended, request_in, request_out, reply_in, reply_out:
            os.close(descriptor)
        output.seek(0)
        text = output.read().decode(errors="backslashreplace")
    if not ready:
        text += "\n(timed out)"
    send({"name": case["name"], "exit": code, "output": text})


def main():
    job = json.loads(sys.stdin.readline())
    os.umask(0o022)
    os.environ.update(job["env"])
    for case in job["cases"]:
        run_case(case, job["timeout"])


main()
