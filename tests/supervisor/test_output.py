import re

from tests.support import events_of


def test_lines_are_prefixed_whole_and_in_order_and_bars_end_as_one_line(plain_fit, capsys):
    def chatter():
        import os

        from tqdm import tqdm

        for number in tqdm(range(500), desc="epoch", mininterval=0):
            print("line", number, end=" ")
            os.write(1, ("é" * 3000 + "\n").encode())

    result = plain_fit(chatter)
    out, err = capsys.readouterr()
    for rank in (0, 1):
        mine = [line for line in out.splitlines() if line.startswith(f"[rank {rank}] ")]
        assert mine == [f"[rank {rank}] line {number} {'é' * 3000}" for number in range(500)]
        assert re.search(rf"^\[rank {rank}\] epoch: 100%\|\S+\| 500/500 [^|]*$", err, re.MULTILINE)
    assert len(out.splitlines()) == 1000
    assert err.startswith("trainwire: local engine")
    assert "\r" not in err
    assert len(err.splitlines()) < 20
    assert len(events_of(result.path, "output")) == 1002
