"""End the command as soon as Ctrl-C is pressed.

Python raises KeyboardInterrupt only between bytecodes, so not while JAX compiles or runs. The
signal's arrival is written to a socket at once, though, where another thread can wait for it.
"""

import os
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from pp_bandits.io.files import abandon_writes

STATUS = 130
_MESSAGE = b"pp-bandits: interrupted; a study run with --checkpoint resumes\n"


@contextmanager
def ends_the_process() -> Iterator[None]:
    """Does nothing where the signal is ignored, as in a background job, or is another's."""
    ours = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if not ours or threading.current_thread() is not threading.main_thread():
        yield
        return
    heard, told = socket.socketpair()
    told.setblocking(False)
    watcher = threading.Thread(target=_watch, args=(heard,), daemon=True)
    watcher.start()
    earlier = signal.set_wakeup_fd(told.fileno())
    # The main thread only stands still, so that it starts no new file.
    signal.signal(signal.SIGINT, lambda *_: watcher.join())
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.set_wakeup_fd(earlier)
        told.close()
        watcher.join()


def _watch(heard: socket.socket) -> None:
    with heard:
        while signals := heard.recv(64):
            if signal.SIGINT in signals:
                with suppress(OSError):
                    os.write(2, b"\n" * os.isatty(2) + _MESSAGE)
                abandon_writes()
                os._exit(STATUS)  # An orderly exit would wait for JAX's threads.
