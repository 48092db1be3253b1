"""Signals are delivered at safe points, so that no library is left holding a lock."""

import signal
import subprocess
import sys

import pytest

PREAMBLE = """
import os, signal, sys, time
from pbsreset.plugin.context import SchedulerContext
from pbsreset.plugin.model import Request
from pbsreset.transport import signals
signal.signal(signal.SIGINT, signal.default_int_handler)
context = SchedulerContext(Request())
"""


def run(program):
    words = [sys.executable, "-uc", PREAMBLE + program]
    return subprocess.run(words, capture_output=True, text=True, timeout=60)


def test_an_interrupt_just_after_a_library_took_a_lock_does_not_hang():
    done = run("""
def interrupt_after_locking(frame, event, function):
    is_polling = frame.f_code.co_name in ("is_alive", "_internal_poll", "_wait")
    if event == "c_return" and function.__name__ == "acquire" and is_polling:
        sys.setprofile(None)
        signal.raise_signal(signal.SIGINT)
try:
    with signals.unwinding():
        sys.setprofile(interrupt_after_locking)
        context.command("sleep", "0.2")
except KeyboardInterrupt:
    print("interrupted")
""")
    assert done.stdout == "interrupted\n", done


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=lambda one: one.name)
def test_a_signal_waits_for_a_safe_point_then_unwinds_and_ends_the_process(number):
    done = run(f"""
with signals.unwinding():
    try:
        with signals.postponed():
            signal.raise_signal({int(number)})
            context.deadline.remaining()
            print("held")
        print("went on")
    finally:
        print("unwound")
""")
    assert (done.stdout.split(), done.returncode) == (["held", "unwound"], -number)


def test_a_call_that_blocks_is_interrupted_all_the_same():
    done = run("""
with signals.unwinding():
    signal.raise_signal(signal.SIGTERM)
    print("not yet")
    time.sleep(600)
""")
    assert (done.stdout, done.returncode) == ("not yet\n", -signal.SIGTERM)


def test_the_callers_own_handler_is_called_once_and_stays():
    done = run("""
signal.signal(signal.SIGTERM, lambda *_: print("handled"))
with signals.unwinding():
    signal.raise_signal(signal.SIGTERM)
    context.deadline.remaining()
    print("went on")
signal.raise_signal(signal.SIGTERM)
""")
    assert (done.stdout.splitlines(), done.returncode) == (["handled", "went on", "handled"], 0)
