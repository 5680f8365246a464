import re
import subprocess
import sys
import zipfile

from tests.support import ROOT, write
from trainwire._net.explain import codes

NOTEBOOK = """
import sys
sys.modules["ray"] = None  # as if it were not installed
import trainwire.torch
def make(offset):
    return lambda config: config["start"] + offset
print(trainwire.__file__, trainwire.torch.TorchTrainer(make(2), train_loop_config={"start": 40}).fit().return_value)
assert "torch" not in sys.modules
"""


def python(*arguments, **options):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **options)


def test_importing_trainwire_or_asking_for_help_loads_no_framework():
    heavy = "{'torch', 'tensorflow', 'jax', 'jinja2', 'ray', 'numpy'}"
    result = python(
        "-c",
        "import sys, trainwire.torch, trainwire.tensorflow, trainwire.jax, trainwire._cli.main;"
        f"print({heavy} & set(sys.modules))",
    )
    assert result.stdout == "set()\n"


def test_a_built_wheel_trains_a_closure_from_standard_input_without_ray(tmp_path):
    assert python("-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT).returncode == 0
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    write(tmp_path / "site" / "ray.py", "raise ImportError('workers have no Ray either')")
    result = python(
        "-", input=NOTEBOOK, cwd=tmp_path, env={"PYTHONPATH": str(tmp_path / "site"), "HOME": str(tmp_path)}
    )
    assert (result.returncode, result.stdout) == (0, f"{tmp_path}/site/trainwire/__init__.py 42\n"), result.stderr


def test_every_code_has_an_entry_in_the_docs():
    documented = set(re.findall(r"^### `(.+)`$", (ROOT / "docs" / "errors.md").read_text(), re.MULTILINE))
    assert documented == {value for name, value in vars(codes).items() if name.isupper()}
