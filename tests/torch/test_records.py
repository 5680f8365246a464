"""These fail when PyTorch moves what the recorder reads, or when the recorder disturbs a process."""

import json
import os
import signal
import subprocess
import sys

import pytest

from tests.support import write
from trainwire._agent.protocol.events import recorded_from
from trainwire._boot._trainwire_stacks import blocks_around

RECORDS = """
    import json, os, sys, torch, torch.distributed as dist
    from trainwire._boot._trainwire_records import CollectiveSender

    def record(prepare=lambda: None):
        if os.fork():  # forks share the import
            return os.wait()
        prepare()
        recorder = CollectiveSender(lambda fields: print(json.dumps(fields), flush=True))
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        dist.all_reduce(torch.ones(2, 3, dtype=torch.bfloat16), group=dist.new_group(group_desc="tp"))
        for now in range(1, 9):
            recorder.poll(now)
        dist.barrier()
        recorder.poll(9)
        recorder.finish()
        os._exit("torch._inductor" in sys.modules)

    bindings = torch._C._distributed_c10d
    if not hasattr(bindings, "_dump_fr_trace") and torch.__version__ < (2, 8):
        sys.exit()
    sys.exit(record()[1] or record(lambda: delattr(bindings, "_dump_fr_trace"))[1])
"""


def test_records_are_sent_once_while_they_stand_still_and_reading_them_imports_no_compiler(tmp_path):
    command = [sys.executable, write(tmp_path / "job.py", RECORDS)]
    environ = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(command, env=environ, capture_output=True, text=True, timeout=100, check=True)
    if not done.stdout:
        pytest.skip("this PyTorch has no flight recorder for Gloo")
    sent = [recorded_from(json.loads(line)).records for line in done.stdout.splitlines()]
    assert [records.occasion for records in sent] == ["still", "moved", "returned"] * 2
    (group,) = [group for group in sent[0].groups if group.calls]
    (call,) = group.calls
    assert (group.description, group.ranks) == ("tp", ((0, 1, 1),))
    assert (call.op, call.number, call.dtype, call.shape, call.is_done) == ("all_reduce", 1, "bfloat16", (2, 3), True)
    assert [frame.line for frame in sent[0].stacks[call.stack] if frame.function == "record"] == [11]
    assert not any(group.calls for group in sent[3].groups)  # as with a release that has no recorder


ABORTS = """
    import ctypes, os, sys, threading, time
    from trainwire._boot._trainwire_records import AbortDelay

    delay = AbortDelay()
    if sys.argv[1] == "is reset":
        import signal
        signal.signal(signal.SIGABRT, signal.SIG_DFL)
        sys.exit(delay.has_begun())
    threading.Thread(target=ctypes.CDLL(None).abort).start()
    while sys.argv[1] == "is not noticed" or not delay.has_begun():
        time.sleep(0.01)
    print("last words", flush=True)
    delay.let_abort()
"""


@pytest.mark.parametrize(
    ("case", "code", "output"),
    [("is noticed", -signal.SIGABRT, "last words\n"), ("is not noticed", -signal.SIGABRT, ""), ("is reset", 0, "")],
)
def test_an_abort_leaves_time_for_last_words_and_always_ends_the_process(tmp_path, case, code, output):
    command = [sys.executable, write(tmp_path / "job.py", ABORTS), case]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout) == (code, output)


def test_the_loops_and_branches_around_a_line_are_found_within_its_function(tmp_path):
    source = """\
        if __name__ == "__main__":
            def train():
                for epoch in range(
                    3
                ):
                    for x, y in loader:
        # for rank in ranks:
                        if dist.get_rank() == 0:
                            log()
                        elif x:
                            if y: step()
                    save()
        """
    file = str(write(tmp_path / "train.py", source))
    assert blocks_around(file, 11) == [("loop", 3), ("batches", 6), ("rank", 10), ("branch", 11)]
    assert blocks_around(file, 12) == [("loop", 3)]
    assert blocks_around(str(tmp_path / "missing.py"), 3) == []
