"""The tutorial's commands, as its page gives them, on the hosts that scripts/lab makes.

`python -m tests.project.test_tutorial` prints their output, for the page.
"""

import os
import re
import subprocess
import sys

from tests.lab import unavailable
from tests.project.test_docs import TUTORIAL, blocks, transcript
from tests.support import ROOT, require

# What the reader does by eye: waits until rank 1 has made a step, and reads the number of its process.
READ_PID = """\
until line=$(trainwire logs tutorial --rank 1 | grep 'at step 1$'); do sleep 1; done
pid=$(echo "$line" | cut -d' ' -f4)
"""


def follow_tutorial():
    """Each command's output."""
    script = ""
    for command, _ in transcript(TUTORIAL):
        if command.startswith("trainwire logs"):
            script += READ_PID
        script += f"echo; echo '$ {command}'\n{re.sub(r'kill -9 [0-9]+', 'kill -9 $pid', command)}\n"
    lab = [sys.executable, "-m", "tests.lab", "sh", "-ec", script]
    done = subprocess.run(lab, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=240)
    assert done.returncode == 0, done.stdout
    return done.stdout.split("\n$ ")[1:]


def test_the_job_survives_the_kill_and_ends_as_the_unbroken_one_did():
    require(not unavailable(), unavailable())
    require(os.path.exists("/usr/sbin/sshd") and os.geteuid() == 0, "needs openssh-server, and root")
    outputs = follow_tutorial()
    unbroken, killed, summary = (
        next(output for output in outputs if output.startswith(f"trainwire {name} "))
        for name in ("run", "attach", "show")
    )
    assert "2 workers on 2 hosts, over data0" in unbroken
    assert "Rank 1 on node2 was killed by SIGKILL" in summary
    assert "from a surviving rank's memory" in killed
    losses = [re.findall(r"epoch \d+: loss .*", output) for output in (unbroken, killed)]
    assert len(losses[0]) == 4
    assert losses[1] == losses[0]


def test_the_page_shows_the_script_that_it_runs():
    assert blocks(TUTORIAL, "python") == [(ROOT / "examples" / "train.py").read_text()]


if __name__ == "__main__":
    print(*(f"$ {output}" for output in follow_tutorial()), sep="\n")
