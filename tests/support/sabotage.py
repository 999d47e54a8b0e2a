"""Preludes that break a run as it writes a file."""

SABOTAGE = """
import errno, os, signal
import localrl.files

def sabotaged(item, sync=localrl.files._sync):
    if {where!r} in str(item):
        {how}
    sync(item)

localrl.files._sync = sabotaged
"""
KILL = "os.kill(os.getpid(), signal.SIGKILL)"
CTRL_C = "signal.signal(signal.SIGINT, signal.default_int_handler); signal.raise_signal(signal.SIGINT)"
DISK_FULL = "raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))"
