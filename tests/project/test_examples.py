import gzip
import runpy

import pytest

from tests.support import ROOT, require

fashion_data = runpy.run_path(str(ROOT / "examples" / "fashion_data.py"))


def test_the_first_example_learns_with_no_network(lab):
    output = lab.host("laptop").sh(f"python {ROOT}/examples/digits.py")
    assert float(output.rpartition("accuracy=")[2]) > 0.9 and "Wrong" not in output


def test_a_download_is_kept_only_if_its_checksum_is_right(tmp_path):
    debian = fashion_data["DEBIAN_FOLDER"]
    require(debian.is_dir(), "needs dataset-fashion-mnist")
    data = fashion_data["load"](fashion_data["download"](debian.as_uri() + "/", tmp_path / "good"))
    assert (data["train_images"].shape, data["test_labels"].shape) == ((60000, 28, 28), (10000,))

    (tmp_path / "train-images-idx3-ubyte.gz").write_bytes(gzip.compress(b"tampered"))
    with pytest.raises(SystemExit, match="checksum is wrong"):
        fashion_data["download"](tmp_path.as_uri() + "/", tmp_path / "bad")
    assert not list((tmp_path / "bad").iterdir())
