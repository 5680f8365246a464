"""The same `trainwire run` on each host of a lab, as a platform would start it."""

SECRET = "only-the-hosts-of-this-lab-know-it"


class Pods:
    """With an empty `secret`, the hosts join without one."""

    def __init__(self, lab, secret=SECRET):
        self.hosts = list(lab.hosts)
        self.commands = {}  # by the host's rank
        self._secret = secret

    def start(self, words):
        """On each host where it does not run any more. Returns host 0's command."""
        for rank, host in enumerate(self.hosts):
            if rank not in self.commands or self.commands[rank].process.poll() is not None:
                place = [f"--nnodes={len(self.hosts)}", f"--node-rank={rank}", f"--master-addr={self.hosts[0].address}"]
                self.commands[rank] = host.start(["trainwire", "run", *place, *words], TRAINWIRE_SECRET=self._secret)
        return self.commands[0]

    def signal(self, rank, name):
        """To the command, and not to its workers."""
        host = self.hosts[rank]
        host.sh(f"kill -{name} {min(host.pids('node-[r]ank'))}")

    def wait(self):
        return [command.wait() for command in self.commands.values()]


def joined(lab):
    """Returns a function that takes the words after `trainwire run`."""
    return Pods(lab).start
