"""deepspeed runs this file in place of the user's script, in its own Python, which need not have trainwire."""

import base64
import json
import os
import sys


def main(arguments: list[str]) -> None:
    # deepspeed puts --local_rank=N straight after the script's name.
    local_rank = arguments[:1] if arguments[0].startswith("--local_rank=") else []
    encoded, *rest = arguments[len(local_rank) :]
    order = json.loads(base64.b64decode(encoded))
    python = [] if order["python"] is None else [sys.executable, *order["python"]]
    words = [*order["exec"], *python, order["script"], *local_rank, *rest]
    os.execve(words[0], words, {**order["variables"], **os.environ})


if __name__ == "__main__":
    main(sys.argv[1:])
