import re

from tests.view.browser import look_at
from tests.view.runs import MadeUpRun, document, trainwire

MARKUP = "<img src=x onerror=alert(1)>"


def two_runs(tmp_path):
    for name, rate, steps in (("slow", "0.1", 60), ("fast", "0.5", 30)):
        run = MadeUpRun(tmp_path / name)
        run.add("launch", command=["trainwire", "run", "train.py", MARKUP, "--lr", rate], commit=name * 10, code="c0de")
        run.start().train(range(steps), lambda step, rate=rate: {"loss": 1 / (1 + step * float(rate))})
        run.measure(step_s=float(rate)).add("run_ended", status="finished").log.close()
    return tmp_path / "slow", tmp_path / "fast"


def test_runs_are_compared_by_command_commit_curve_and_speed(capsys, tmp_path):
    runs = two_runs(tmp_path)
    code, out, _ = trainwire(capsys, "show", *runs)
    assert code == 0
    assert "fast has `--lr 0.5` for `--lr 0.1`" in out
    assert re.search(r"commit +slowslowsl +fastfastfa", out) and re.search(r"a step takes +100 ms +500 ms", out)
    slow, fast = re.findall(r"loss .* ([▁-█]+)\n", out)
    assert (len(slow), len(fast), slow[0], fast[-1]) == (30, 15, "█", "▁")
    assert [run["commit"][:4] for run in document(capsys, "show", *runs)["runs"]] == ["slow", "fast"]


def test_the_comparison_and_a_long_traceback_fit_a_page(lab, capsys, tmp_path):
    failed = MadeUpRun(tmp_path / "failed").start()
    failed.add("run_ended", status="failed", error="Rank 0 raised KeyError\n\n" + "  File deep.py\n" * 300).log.close()
    pages = [tmp_path / "both.html", tmp_path / "failed.html"]
    assert trainwire(capsys, "show", *two_runs(tmp_path), "--html", pages[0])[0] == 0
    assert trainwire(capsys, "show", failed.folder, "--html", pages[1])[0] == 0
    both, folded = look_at(lab, pages, widths=(400,))
    assert (both["overflow"], both["active"], both["broken"]) == (0, 0, [])
    assert MARKUP in both["text"] and pages[0].read_text().count('class="line"') == 2
    assert "Rank 0 raised KeyError" in folded["text"] and folded["height"] < 2500
