"""What a host runs for the check before training. `_net.check` leads it."""

import subprocess
import sys
from collections.abc import Mapping

_BOOT = "import sys; sys.path[:] = sys.argv[2:]; import trainwire._agent.check.host as h; h.serve(int(sys.argv[1]))"


def start_check(environ: Mapping[str, str], fd: int) -> None:
    """For a host that has no fork server."""
    command = [sys.executable, "-c", _BOOT, str(fd), *sys.path]
    subprocess.run(command, stdin=subprocess.DEVNULL, stdout=2, pass_fds=[fd], env=environ, start_new_session=True)
