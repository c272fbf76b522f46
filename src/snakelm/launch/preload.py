"""The fork server imports this first.

A stop signal may be sent to the whole process group. The server must live through it, since the
ranks' exit statuses pass through it, and new ranks must not die of it before they listen.
"""

import atexit
import gc
import os
import signal

signal.signal(signal.SIGUSR1, signal.SIG_IGN)
signal.signal(signal.SIGTERM, signal.SIG_IGN)

# The server only imports, and keeps it all. A rank that went through those objects would copy them.
gc.disable()
os.register_at_fork(before=gc.freeze, after_in_child=gc.enable)
atexit.register(gc.freeze)
