"""A job on a Ray cluster with two networks and no shared storage, and the faults that can befall it."""

import json
import re
import signal
import time

import psutil

from tests.support import JOBS, events_of, eventually, json_in


class Site:
    """The head runs only the driver. Each other host has room for one worker."""

    def __init__(self, lab, workers=3):
        self.lab = lab
        self.live = {}
        self.head = self._build()
        self.head.ray_options = ["--num-cpus=0"]
        for _ in range(workers):
            self._build()
        lab.start_ray()
        self.driver = None

    def add_host(self, *firewall):
        host = self._build()
        if firewall:
            host.firewall(*firewall)
        self.lab.join_ray(host)

    def start(self, **settings):
        self.settings = settings
        (self.head.folder / "stop").unlink(missing_ok=True)
        self.driver = self.head.start(["python", JOBS / "resumable.py", json.dumps(settings)])

    def finish(self):
        (self.head.folder / "stop").touch()
        result = self.driver.wait()
        assert result.code == 0, result.output[-5000:]
        return json_in(result.output)

    def events(self, kind):
        return events_of(self.head.path(f"/mnt/runs/{self.settings.get('name', 'run')}"), kind)

    def steps(self):
        """Each as (step, first step of its attempt, rank, pid, time)."""
        found = re.findall(r"STEP (\d+) from (\d+) rank (\d+) pid (\d+) at ([\d.]+)\n", self.driver.output)
        return [(*map(int, fields[:4]), float(fields[4])) for fields in found]

    def await_new_workers(self, since, seconds=120):
        """Returns the first step that workers other than those of `since` made."""
        old = {step[2:4] for step in since}
        begun = max((step[4] for step in since), default=0)

        def fresh():
            assert self.driver.process.poll() is None, self.driver.output[-5000:]
            return next((step for step in self.steps() if step[2:4] not in old and step[4] > begun), None)

        try:
            return eventually(fresh, seconds)
        except AssertionError as error:
            raise AssertionError(f"{error}\n{self.driver.output[-5000:]}") from None

    def await_checkpoint(self):
        seen = time.time()
        eventually(lambda: any(event["time"] > seen for event in self.events("checkpoint")[-1:]))

    def seat(self, rank):
        started = [event for event in self.events("worker_started") if event["rank"] == rank][-1]
        return self.live[started["host"]], started["pid"]

    def address_in_use(self):
        return self.events("worker_placed")[-1]["addresses"][0]

    def kill_worker(self, rank):
        host, pid = self.seat(rank)
        host.sh(f"kill -9 {pid}")

    def kill_driver(self):
        psutil.Process(self.driver.process.pid).children()[0].send_signal(signal.SIGKILL)
        self.driver.wait()

    def power_off(self, rank):
        self.live.pop(self.seat(rank)[0].name).power_off()

    def workers_left(self):
        return {name: pids for name, host in self.live.items() if (pids := host.pids("fork_[s]erver"))}

    def _build(self):
        number = len(self.lab.hosts) + 1
        host = self.live[f"node{number}"] = self.lab.host(f"node{number}")
        self.lab.plug(host, "eth0", "lan", f"10.77.0.{number}/24", mbit=200)
        self.lab.plug(host, "data0", "data", f"10.78.0.{number}/24", mbit=5000)
        host.etc("hosts", "\n".join(["127.0.0.1 localhost", *(f"10.77.0.{n} node{n}" for n in range(1, 100))]))
        return host
