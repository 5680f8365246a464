"""The variables that a script reads for itself."""

import sys

import pytest

from tests.support import write
from trainwire._run.config.variables import describe_unsent, offered_variables, own_variables
from trainwire._supervisor.project.sending import Project

PLAIN = {"LR": "3e-4", "LORA_RANK": "8", "MODEL": "meta-llama/Llama-3.1-8B-Instruct", "OUT_DIR": "./out", "seed": "1"}
PLAIN |= {"MAX_TOKENS": "512", "TOKENIZER": "gpt2", "DRY_RUN": ""}
NAMED = {"DATA": "/home/me/data", "HF_HOME": "/mnt/hf", "DB_PASS": "x", "OPENAI_KEY": "x", "DB": "pg://me:x@db"}
NAMED |= {"SLACK": "https://hooks.example/T0/a1B2c3D4e5F6g7H8i9J0k1L2", "COMET": "0123456789abcdef" * 2}
OF_EVERY_HOST = {"HOME": "/me", "USER": "me", "RANK": "0", "CUDA_VISIBLE_DEVICES": "0", "https_proxy": "proxy:1"}
OF_EVERY_HOST |= {"MASTER_ADDR": "gpu1", "SLURM_PROCID": "0"}


@pytest.fixture
def words_in(tmp_path, monkeypatch):
    def find(files):
        for name, text in files.items():
            write(tmp_path / name, text)
        monkeypatch.chdir(tmp_path)
        return Project(str(tmp_path), "run", print, False, False).words()

    return find


def test_plain_settings_travel_and_secrets_and_paths_are_named(words_in):
    environ = PLAIN | NAMED | OF_EVERY_HOST
    words = words_in({"lib/settings.py": "".join(f"os.environ.get({name!r})\n" for name in environ)})
    environ |= {"UNREAD": "1", "UNREAD_DIR": "/x"}
    assert offered_variables(environ, words) == PLAIN
    hosts = {"gpu1": own_variables({"LR": "3e-4", "LORA_RANK": "16", "DATA": "/data"})}
    lacking, differing = describe_unsent(environ, ["DB"], hosts, words)
    assert lacking.startswith("COMET, DB_PASS, HF_HOME, OPENAI_KEY, SLACK are set here but not on gpu1")
    assert differing.startswith("LORA_RANK is set otherwise on gpu1")


def test_names_are_found_in_settings_shell_scripts_and_a_notebooks_cells(words_in, monkeypatch):
    monkeypatch.setitem(sys.modules, "IPython", sys)
    monkeypatch.setattr(sys.modules["__main__"], "In", ["", "os.getenv('IN_CELL')"], raising=False)
    words = words_in({"conf/a.yaml": "lr: ${oc.env:LR,0.1}\nrun: ${RUN}", "launch.sh": "echo $SEED $NODE_RANK"})
    environ = dict.fromkeys(["LR", "RUN", "IN_CELL", "SEED", "NODE_RANK", "UNREAD"], "1")
    assert offered_variables(environ, words).keys() == {"LR", "RUN", "IN_CELL", "SEED"}
