"""Valid scripts that a launcher could easily change. `test_same_as_torchrun` runs each of them twice."""

import textwrap
from dataclasses import dataclass, field

# Every case has this beside it. Each rank leaves its final weights in a file.
FIT = """
import os
import torch
import torch.distributed as dist

def data():
    generator = torch.Generator().manual_seed(int(os.environ["RANK"]))
    return torch.utils.data.TensorDataset(torch.randn(32, 64, generator=generator))

def fit(batches=None):
    if not dist.is_initialized():
        dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for (batch,) in batches or torch.utils.data.DataLoader(data(), 8, shuffle=True):
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
    with open(f"weights{dist.get_rank()}", "w") as file:
        print([parameter.tolist() for parameter in model.parameters()], file=file)
    dist.barrier()
    dist.destroy_process_group()
"""

LOADER = """
    import sys, torch, fit

    class Noisy(torch.utils.data.Dataset):  # a spawned process finds this by importing the script again
        rows = fit.data()
        def __len__(self): return 32
        def __getitem__(self, index): return (self.rows[index][0] + torch.rand(1),)

    if __name__ == "__main__":
        fit.fit(torch.utils.data.DataLoader(Noisy(), 8, num_workers=1, multiprocessing_context=sys.argv[1]))
        print("loaded by", sys.argv[1])
"""

IDENTITY = """
    import os, sys
    print(sys.argv, sys.orig_argv[1:], sys.path, os.getcwd())
    print(__name__, __file__, __package__, __spec__ and __spec__.name, __doc__, type(__loader__), type(__builtins__))
    print(sorted(globals()), vars(sys.modules["__main__"]) is globals())
    def typed(value: int): pass
    print(typed.__annotations__)
"""


@dataclass
class Case:
    script: str | bytes  # train.py
    shows: bytes  # what rank 0 must print, so that two empty outputs cannot agree
    files: dict[str, str] = field(default_factory=dict)
    links: dict[str, str] = field(default_factory=dict)
    words: tuple[str, ...] = ("train.py",)
    workers: int = 2
    stdin: bytes = b""
    exit_code: int = 0
    trains: bool = False

    def write_to(self, folder):
        for name, text in {"fit.py": FIT, "train.py": self.script, **self.files}.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(text if isinstance(text, bytes) else textwrap.dedent(text).encode())
        for name, target in self.links.items():
            (folder / name).symlink_to(target)


CASES = {
    "variable before the import": Case(
        """
        import logging, os
        with open("effects" + os.environ["RANK"], "a") as file:
            file.write("once")
        os.environ["TORCH_LOGS"] = "dynamo"
        import fit
        print("level", logging.getLogger("torch._dynamo").level)
        fit.fit()
        """,
        b"level 20",
        trains=True,
    ),
    "variable from a module": Case(
        "import settings, torch; print('threads', torch.get_num_threads())",
        b"threads 2",
        {"settings.py": "from os import environ; environ.update(OMP_NUM_THREADS='2', MKL_DYNAMIC='false')"},
    ),
    "variable from dotenv": Case(
        """
        import logging
        from dotenv import load_dotenv
        load_dotenv()
        import torch
        print("level", logging.getLogger("torch._dynamo").level)
        """,
        b"level 10",
        {".env": "TORCH_LOGS=+dynamo\n"},
    ),
    "variable from putenv": Case(
        """
        import os
        os.putenv("ATEN_CPU_CAPABILITY", "default")
        os.putenv("OMP_NUM_THREADS", "2")
        import torch
        print(torch.backends.cpu.get_cpu_capability(), torch.get_num_threads())
        """,
        b"DEFAULT",
    ),
    "variable between torch and dynamo": Case(
        """
        import os, torch
        os.environ["TORCHDYNAMO_VERBOSE"] = "1"
        import torch._dynamo
        print("verbose", torch._dynamo.config.verbose)
        """,
        b"verbose True",
        workers=1,
    ),
    "another torch on the path": Case(
        "import sys; sys.path.insert(0, 'vendor'); import torch; print(torch.__version__)",
        b"vendored",
        {"vendor/torch/__init__.py": "__version__ = 'vendored'"},
    ),
    "seeds before the import": Case(
        """
        import gc, random, numpy
        random.seed(1)
        numpy.random.seed(1)
        import torch, fit
        fit.fit()
        print("drew", random.random(), numpy.random.rand(), gc.isenabled(), gc.get_threshold(), torch.get_num_threads())
        """,
        b"drew",
        trains=True,
    ),
    "spawn loader": Case(LOADER, b"loaded by spawn", words=("train.py", "spawn"), trains=True),
    "forkserver loader": Case(LOADER, b"loaded by forkserver", words=("train.py", "forkserver"), trains=True),
    "fork loader": Case(LOADER, b"loaded by fork", words=("train.py", "fork"), trains=True),
    "package": Case(
        "",
        b"kit.__main__",
        {"kit/__init__.py": "import sys; print('while importing', sys.argv)", "kit/__main__.py": IDENTITY},
        words=("-m", "kit", "--workers", "a b"),
    ),
    "module that trains": Case(
        "",
        b"trained",
        {"kit/__init__.py": "", "kit/train.py": "from . import more; more.fit(); print('trained')"}
        | {"kit/more.py": "from fit import fit"},
        words=("-m", "kit.train"),
        trains=True,
    ),
    "argv and file": Case(IDENTITY, b"['./train.py', '-m'", words=("./train.py", "-m", "--", "", "\udcff")),
    "link to a script": Case(
        "", b"['link.py']", {"real/code.py": IDENTITY}, {"link.py": "real/code.py"}, words=("link.py",)
    ),
    "folder": Case("", b"['app']", {"app/__main__.py": IDENTITY}, words=("app",)),
    "exit handlers and threads": Case(
        """
        import atexit, os, pickle, threading, time

        class State: pass

        def save():
            print("pickled", type(pickle.loads(pickle.dumps(State()))).__name__)
            open("saved" + os.environ["RANK"], "w").close()

        atexit.register(save)
        threading.Timer(0.1, print, ["timer"]).start()
        for thread in threading.enumerate():
            if thread is not threading.current_thread():
                thread.join()
        while os.environ["RANK"] == "0" and not os.path.exists("saved1"):
            time.sleep(0.05)
        unclosed = open("unclosed" + os.environ["RANK"], "w")
        unclosed.write("flushed at exit")
        """,
        b"timer\npickled State",
    ),
    "training in an exit handler": Case(
        "import atexit, fit; atexit.register(print, 'trained'); atexit.register(fit.fit)", b"trained", trains=True
    ),
    "signal handlers": Case(
        """
        import os, signal, time
        print([signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT, signal.SIGPIPE, signal.SIGCHLD)])
        print(signal.pthread_sigmask(signal.SIG_BLOCK, []), signal.set_wakeup_fd(-1))
        for number in (signal.SIGUSR1, signal.SIGTERM, signal.SIGALRM):
            signal.signal(number, lambda number, _: print("got", signal.Signals(number).name))
            signal.raise_signal(number)
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        time.sleep(0.5)
        """,
        b"got SIGTERM\ngot SIGALRM\ngot SIGALRM",
    ),
    "failure beside a peer that saves": Case(
        """
        import atexit, os, signal, sys, time
        if os.environ["RANK"] == "0":
            signal.signal(signal.SIGTERM, lambda *_: sys.exit(print("saved on SIGTERM")))
            open("ready", "w").close()
            time.sleep(600)
        while not os.path.exists("ready"):
            time.sleep(0.05)
        sys.excepthook = lambda kind, error, frames: print("hook", kind.__name__, frames.tb_lineno)
        atexit.register(print, "exit handler")
        log = open("log", "w")
        log.write("the last lines")
        raise KeyError("workers_per_host")
        """,
        b"saved on SIGTERM",
        exit_code=1,
    ),
    "stdin": Case(
        "import sys; print(input(), sys.stdin.buffer.isatty(), sys.stdin.read().split())",
        b"one False ['two', 'three']",
        stdin=b"one\ntwo\nthree",
        workers=1,
    ),
    "child processes": Case(
        """
        import multiprocessing, os, subprocess, sys

        def square(number): return number * number

        if __name__ == "__main__":
            subprocess.run([sys.executable, "-c", "import os, sys; print('child', os.environ['RANK'], sys.path)"])
            os.system("echo shell; echo to stderr >&2")
            if os.fork() == 0:
                sys.exit(3)
            print(os.waitstatus_to_exitcode(os.wait()[1]))
            try:
                os.wait()
            except ChildProcessError:
                print("no child is left")
            for method in ("fork", "spawn"):
                with multiprocessing.get_context(method).Pool(1) as pool:
                    print(pool.map(square, [2, 3]))
        """,
        b"3\nno child is left\n[4, 9]\n[4, 9]",
    ),
    "training in a child": Case(
        "import subprocess, sys; print('ended', subprocess.call([sys.executable, '-c', 'import fit; fit.fit()']))",
        b"ended 0",
        trains=True,
    ),
    "replacing itself": Case(
        "import os, sys; os.execv(sys.executable, [sys.executable, '-c', 'import fit; fit.fit(); print(\"trained\")'])",
        b"trained",
        trains=True,
    ),
    "bytes and no final newline": Case(
        b"# coding: latin-1\r\nimport os, sys\r\nprint('\xe9')\r\nos.write(1, b'\\xff\\xfe \\x00\\n\\n')\r\n"
        b"os.write(2, b'caf\\xe9\\n')\r\nsys.stdout.write('no newline')",
        b"\xff\xfe \x00\n\nno newline",
    ),
    "torchrun's variables": Case(
        '''
        import os, torch
        names = """RANK LOCAL_RANK WORLD_SIZE LOCAL_WORLD_SIZE GROUP_RANK GROUP_WORLD_SIZE ROLE_NAME ROLE_RANK
            ROLE_WORLD_SIZE OMP_NUM_THREADS MASTER_ADDR TORCHELASTIC_RESTART_COUNT TORCHELASTIC_MAX_RESTARTS
            TORCHELASTIC_USE_AGENT_STORE TORCH_NCCL_ASYNC_ERROR_HANDLING"""
        print({name: os.environ[name] for name in names.split()}, os.getenv("PYTORCH_NVML_BASED_CUDA_CHECK"))
        print([name in os.environ for name in ("MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_ERROR_FILE")])
        ''',
        b"'OMP_NUM_THREADS': '1'",
    ),
    "two groups in turn": Case(
        """
        import os, torch.distributed as dist, fit
        store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
        for turn in "ab":
            dist.init_process_group(
                "gloo", store=dist.PrefixStore(turn, store), rank=int(os.environ["RANK"]), world_size=2
            )
            fit.fit()
            print("turn", turn)
        """,
        b"turn b",
        trains=True,
    ),
    "exit code": Case("import sys; print('leaving'); sys.exit(3)", b"leaving", workers=1, exit_code=1),
    "exit message": Case("import sys; print('leaving'); sys.exit('no data')", b"leaving", workers=1, exit_code=1),
    "clean exit by a subclass": Case("class Done(SystemExit): pass\nprint('done'); raise Done", b"done"),
    "os._exit": Case("import os; print('gone'); os._exit(0)", b"gone"),
    "killed": Case("import os; print('dying'); os.kill(os.getpid(), 9)", b"dying", workers=1, exit_code=1),
    "closed and replaced streams": Case(
        """
        import os, sys
        print("first", sys.stdout.write_through, sys.stdout.encoding, sys.stdout.errors)
        sys.stdout.close()
        sys.stdout = open("out" + os.environ["RANK"], "w")
        print("second")
        """,
        b"first True",
    ),
    "no torch": Case(
        "import sys; print(sorted({'torch', 'numpy'} & sys.modules.keys()), sys.flags, sys.getrecursionlimit())",
        b"[] sys.flags",
    ),
}
