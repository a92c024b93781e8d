"""Saves a checkpoint periodically, and at once when the process is asked to stop."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any

from mdjax.system import hosts

CHECKPOINT_INTERVAL_SECONDS = 60.0
HOST_SYNC_INTERVAL_STEPS = 8
"""Hosts must save together, and the collective that decides it stalls their devices."""


@contextmanager
def handle_preemption(
    start_save: Callable[[], None], wait_for_save: Callable[[], None]
) -> Iterator[Callable[[], None]]:
    """Yields a function to call between steps, which saves when a checkpoint is due.

    SIGTERM and SIGINT are deferred to that call, and take effect once the save is on disk. A second signal is not.
    """
    is_main_thread = threading.current_thread() is threading.main_thread()
    handlers = {number: signal.getsignal(number) or signal.SIG_DFL for number in (signal.SIGTERM, signal.SIGINT)}
    handlers = {number: handler for number, handler in handlers.items() if is_main_thread and handler != signal.SIG_IGN}
    received_signals: list[int] = []
    call_counter, deadline = count(1), time.monotonic() + CHECKPOINT_INTERVAL_SECONDS

    def restore_handlers() -> None:
        for number, handler in handlers.items():
            signal.signal(number, handler)

    def defer_signal(number: int, _: Any) -> None:
        received_signals.append(number)
        restore_handlers()

    def save_and_deliver_signal() -> None:
        nonlocal deadline
        must_stop = hosts.is_true_on_any_host(bool(received_signals))
        start_save()
        deadline = time.monotonic() + CHECKPOINT_INTERVAL_SECONDS
        if must_stop:
            wait_for_save()
            hosts.synchronize_hosts()
            restore_handlers()
            signal.raise_signal(received_signals.pop() if received_signals else signal.SIGTERM)

    def save_if_due() -> None:
        if hosts.is_multihost() and next(call_counter) % HOST_SYNC_INTERVAL_STEPS:
            return
        if hosts.is_true_on_any_host(bool(received_signals) or time.monotonic() >= deadline):
            save_and_deliver_signal()

    for number in handlers:
        signal.signal(number, defer_signal)
    try:
        yield save_if_due
        wait_for_save()
        if hosts.is_true_on_any_host(bool(received_signals)):  # The signal arrived during or after the last step.
            save_and_deliver_signal()
    finally:
        restore_handlers()
