"""Made-up runs, written through the real event log."""

import contextlib
import fcntl
import json
import math
import random

import msgspec

from tests.net.clusters import measured, on_networks
from trainwire._agent.protocol.events import Usage
from trainwire._cli.main import main
from trainwire._net.explain.verdict import judge
from trainwire._net.saved import to_json
from trainwire._run.storage.event_log import EventLog
from trainwire._run.view.usage_log import UsageLog

START = 1_700_000_000.0


def trainwire(capsys, *arguments):
    code = main(list(map(str, arguments)))
    return code, *capsys.readouterr()


def document(capsys, *arguments):
    code, out, err = trainwire(capsys, *arguments, "--json")
    assert code == 0, err
    return json.loads(out)


class MadeUpRun:
    def __init__(self, folder, hosts=("node0", "node1"), each=1, follower=lambda log: None, engine="ray", **more):
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.hosts, self.each = folder, hosts, each
        self.log, self.now, self.attempts = EventLog(folder / "events.jsonl"), START, 0
        follower(self.log)
        self.ranks = range(len(hosts) * each)
        self.add(
            "run_started", name=folder.name, engine=engine, workers=len(self.ranks), pid=4242, host=hosts[0], **more
        )

    def add(self, event, after=0.0, **fields):
        self.now += after
        self.log.append(event, self.now, **fields)
        return self

    def start(self):
        """Takes 6 s, and half a second before that."""
        self.add("phase", 0.5, name="place")
        self.add("attempt_started", 1, attempt=self.attempts, workers=len(self.ranks))
        self.add("phase", name="measure").add("phase", 1, name="import")
        for rank in self.ranks:
            host, local = divmod(rank, self.each)
            addresses = [f"10.2.0.{host + 1}"]
            self.add("worker_placed", rank=rank, host=self.hosts[host], addresses=addresses, device=f"cuda:{local}")
            self.add("worker_started", rank=rank, host=self.hosts[host], pid=100 + rank)
        self.attempts, self.reports = self.attempts + 1, 0
        return self.add("phase", 3, name="connect").add("phase", 1, name="train")

    def train(self, steps, metrics=lambda step: {"loss": 1 / (1 + step)}, ranks=None, seconds=1.0):
        for step in steps:
            self.now += seconds
            for rank in self.ranks if ranks is None else ranks:
                self.add("report", rank=rank, report=self.reports, metrics=metrics(step))
            self.reports += 1
        return self

    def measure(self, step_s=0.41):
        split = {"compute": 0.24, "data": 0.05, "peers": 0.0, "network": 0.71, "checkpoint": 0.0}
        ranks = [{"rank": rank, "host": self.hosts[rank // self.each], **split} for rank in self.ranks[:64]]
        self.add("steps", step_s=step_s, split=split, ranks=ranks, cause="link", text="The link is full.")
        usage = UsageLog(self.add, len(self.hosts))
        for host in self.hosts:
            traffic = {"eth0": (1e3, 1e3), "ib0": (117.5e6, 117.5e6)}
            usage.hear(host, Usage(12.0, 64.0, 100 << 30, 512 << 30, traffic, 8, 0.62, 60 << 30, 80 << 30))
        return self

    @contextlib.contextmanager
    def locked(self):
        """As by a driver that is alive."""
        self.log.flush()
        with (self.folder / ".lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield lock

    def kill(self, rank):
        host = self.hosts[rank // self.each]
        summary = f"Rank {rank} on {host} was killed by SIGKILL."
        self.add("worker_exited", rank=rank, code=-9, out_of_memory=False)
        return self.add("failure", kind="killed", rank=rank, host=host, summary=summary, detail="Its last output: hi")

    def end(self, status="finished", **fields):
        for rank in self.ranks if status == "finished" else ():
            self.add("worker_returned", rank=rank)
        return self.add("run_ended", 0.5, status=status, **fields).close()

    def close(self):
        self.log.close()
        return self.folder


def network_of(names, **rules):
    hosts = on_networks(len(names), {"eth0": "10.1", "ib0": "10.2"})
    hosts = [msgspec.structs.replace(host, name=name) for host, name in zip(hosts, names, strict=True)]

    def mbit(source, target, to):
        return (4700 if to.interface == "ib0" else 200) if (target - source) % len(names) in (1, 2) else None

    report, chance = measured(hosts, mbit=mbit, **rules), random.Random(0)
    links = [
        msgspec.structs.replace(link, rtt_ms=chance.uniform(0.1, 0.13) * (5 if 7 in (link.source, link.target) else 1))
        for link in report.links
    ]
    return to_json(judge(msgspec.structs.replace(report, links=tuple(links))))


def eventful(folder, hosts, reports, each=1):
    """Has a failure, a spike and a NaN."""
    run, chance = (
        MadeUpRun(folder, [f"gpu-{number:03d}" for number in range(hosts)], each, score="step"),
        random.Random(0),
    )

    def metrics(step):
        loss = 2.3 * math.exp(-4 * step / reports) * chance.uniform(0.9, 1.1)
        loss = {reports // 3: 4.0, reports * 4 // 5: math.nan}.get(step, loss)
        return {"loss": loss, "val": {"accuracy": 1 - loss / 5}, "step": step, "stage": "fine-tuning"}

    for steps in (range(reports // 2), range(reports // 2, reports)):
        run.start()
        if steps.start:
            run.add("recovered", seconds=6.5)
        run.measure(0.5).train(steps[:-1], metrics, ranks=[0]).train(steps[-1:], metrics).measure()
        run.add(
            "checkpoint", name=f"checkpoint_{run.attempts:06d}", report=0, metrics=metrics(steps[-1]), bytes=5 << 28
        )
        run.add("output", rank=0, host=run.hosts[0], stream="stdout", text=f"step {steps[-1]} saved")
        if not steps.start:
            run.add("straggler", rank=1, host=run.hosts[0], text="Rank 1 takes 3.1 times as long as the others.")
            run.kill(run.ranks[-1])
    (folder / "network.json").write_text(network_of(run.hosts))
    return run.end()
