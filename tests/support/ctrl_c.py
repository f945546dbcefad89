"""Presses Ctrl-C for a test."""

import contextlib
import gc
import os
import signal
import threading


@contextlib.contextmanager
def ctrl_c_after(seconds):
    """A shell's background job ignores the signal, and Python drops one that lands in a collected object's callback."""
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    timer = threading.Timer(seconds, os.kill, (os.getpid(), signal.SIGINT))
    gc.disable()
    try:
        timer.start()
        yield
    finally:
        timer.cancel()
        gc.enable()
        signal.signal(signal.SIGINT, handler)
