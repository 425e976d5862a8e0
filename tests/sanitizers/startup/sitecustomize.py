"""Lets ranks simulate hosts under ThreadSanitizer. Python imports this file when it starts.

Only a process with one thread can enter a user namespace, and the sanitizer keeps a thread of its own for
housekeeping. Announcing a sandbox ends that thread, here and in every process that is forked from here.
"""

import ctypes
import threading

# The sanitizer ignores the announcement until the program has started a thread.
_first = threading.Thread()
_first.start()
_first.join()
ctypes.CDLL(None).__sanitizer_sandbox_on_notify(None)
