"""A signal handler may interrupt any call of a worker, make any call itself, and then return or raise."""

import contextlib
import itertools
import os
import signal
import sys
import threading
import time

import pytest

import trainwire
from tests.loops import read, save
from tests.support import events_of

pytestmark = pytest.mark.timeout(60)

LARGE = "x" * 9000  # more than a pipe takes in one piece
OURS = os.path.join(os.path.dirname(trainwire.__file__), "_agent", "worker")


class LeaveError(Exception):
    pass


def interrupt_everywhere(call, handle, leaves=False):
    """Repeats `call`, with SIGTERM at its first line, then at its second, and so on. Returns how often it came."""

    def handler(*_):
        handle()
        if leaves:
            raise LeaveError

    def trace(frame, event, argument):
        nonlocal lines_left
        lines_left -= 1
        if lines_left == -1:
            signal.raise_signal(signal.SIGTERM)
        return trace

    def trace_ours(frame, event, argument):
        return trace if frame.f_code.co_filename.startswith(OURS) else None

    signal.signal(signal.SIGTERM, handler)
    for line in itertools.count():
        lines_left = line
        with contextlib.suppress(LeaveError):
            sys.settrace(trace_ours)
            try:
                call()
            finally:
                sys.settrace(None)
        if lines_left >= 0:
            break
    return line


def reports(tmp_path):
    records = events_of(tmp_path / "run", "report")
    assert [record["report"] for record in records] == list(range(len(records)))
    return [record["metrics"] for record in records]


@pytest.mark.parametrize("leaves", [False, True], ids=["returns", "raises"])
def test_a_report_from_a_handler_arrives_whole_and_in_order(plain_fit, tmp_path, leaves):
    def train():
        loop, handler = itertools.count(), itertools.count()
        return interrupt_everywhere(
            lambda: trainwire.report({"loop": next(loop), "text": LARGE}),
            lambda: trainwire.report({"handler": next(handler), "text": LARGE}),
            leaves,
        )

    signals = plain_fit(train, workers=1).return_value
    made = reports(tmp_path)
    assert signals > 10
    assert {metrics["text"] for metrics in made} == {LARGE}
    assert [metrics["handler"] for metrics in made if "handler" in metrics] == list(range(signals))
    from_loop = [metrics["loop"] for metrics in made if "loop" in metrics]
    assert from_loop == (sorted(set(from_loop)) if leaves else list(range(signals + 1)))


@pytest.mark.parametrize("leaves", [False, True], ids=["returns", "raises"])
def test_a_checkpoint_from_a_handler_is_stored_though_it_interrupted_another(plain_fit, tmp_path, leaves):
    def train():
        numbers = itertools.count()

        def save_and_read():
            save(number := next(numbers), {"handler": number})
            assert read(trainwire.get_checkpoint()) == str(number)

        return interrupt_everywhere(lambda: save("loop"), save_and_read, leaves)

    result = plain_fit(train, workers=1)
    stored = [(read(checkpoint), metrics) for checkpoint, metrics in result.best_checkpoints]
    assert result.return_value > 30
    assert [text for text, metrics in stored if metrics] == [str(number) for number in range(result.return_value)]
    assert {text for text, metrics in stored if not metrics} == {"loop"}
    assert leaves or len(stored) == len(reports(tmp_path))


def test_a_handler_may_make_any_call_inside_any_other(plain_fit, tmp_path):
    def train():
        def make_all():
            trainwire.annotate("in the handler")
            assert trainwire.get_preemption_info() is None
            assert read(trainwire.get_checkpoint()) == "saved"

        save("saved")
        saved = trainwire.get_checkpoint()
        calls = [
            lambda: trainwire.annotate("in the loop"),
            trainwire.get_preemption_info,
            trainwire.get_checkpoint,
            lambda: trainwire.report({}, saved, None, trainwire.CheckpointUploadMode.ASYNC, False),
        ]
        return sum(interrupt_everywhere(call, make_all) for call in calls)

    signals = plain_fit(train, workers=1).return_value
    notes = [record["text"] for record in events_of(tmp_path / "run", "notice")]
    assert notes.count("rank 0 notes info: in the handler") == signals


def test_signals_that_cut_into_a_write_to_a_full_pipe_tear_nothing(plain_fit, tmp_path):
    def train():
        handled = []

        def send_signals():
            for number in range(50):
                signal.pthread_kill(threading.main_thread().ident, signal.SIGTERM)
                while len(handled) == number:
                    time.sleep(0.001)

        signal.signal(signal.SIGTERM, lambda *_: handled.append(trainwire.report({"handler": len(handled)})))
        sender = threading.Thread(target=send_signals)
        sender.start()
        while sender.is_alive():
            trainwire.report({"text": LARGE * 50})

    plain_fit(train, workers=1)
    made = reports(tmp_path)
    assert [metrics["handler"] for metrics in made if "handler" in metrics] == list(range(50))
    assert {metrics["text"] for metrics in made if "text" in metrics} == {LARGE * 50}


def test_threads_that_report_at_once_lose_nothing(plain_fit, tmp_path):
    def train():
        def report_all(name):
            for step in range(500):
                trainwire.report({name: step})

        threads = [threading.Thread(target=report_all, args=[name]) for name in "abc"]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()

    plain_fit(train, workers=1)
    made = reports(tmp_path)
    assert [[metrics[name] for metrics in made if name in metrics] for name in "abc"] == [list(range(500))] * 3
