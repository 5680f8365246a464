"""The function that the workers of a WorkerGroup run."""

from __future__ import annotations

import pickle
import sys

import cloudpickle

from trainwire._agent.protocol.events import NextCall, Raised, Returned
from trainwire._agent.worker import ray_link
from trainwire._agent.worker.process import describe_error
from trainwire._agent.worker.session import current_session
from trainwire._agent.worker.specs import Framework


def serve(framework: Framework) -> None:
    link = current_session("serve").link
    last: Returned | Raised | None = None
    while (packed := link.ask(NextCall(last))) is not None:
        try:
            call = pickle.loads(packed)
            if "ray" in sys.modules:
                ray_link.join_cluster()
            last = Returned(cloudpickle.dumps(call()))
        except Exception as error:
            last = describe_error(error, framework)
