"""The pages, as a real browser lays them out."""

import pytest

from tests.lab import networks
from tests.net.clusters import drop_if
from tests.support import DOCTOR, ROOT
from tests.view.browser import look_at
from tests.view.runs import MadeUpRun, eventful, network_of, trainwire

MARKUP = "</pre></title></svg>\"'><img src=x onerror=alert(1)>{{7*7}}"


def page_of(capsys, folder, page):
    code, _, err = trainwire(capsys, "show", folder, "--html", page)
    assert code == 0, err
    return page


@pytest.mark.parametrize(
    ("hosts", "reports"), [(2, 10), (200, 20_000), pytest.param(200, 1_000_000, marks=pytest.mark.slow)]
)
def test_a_runs_page_fits_a_desk_and_a_phone(lab, capsys, tmp_path, hosts, reports):
    page = page_of(capsys, eventful(tmp_path / "run", hosts, reports), tmp_path / "run.html")
    assert page.stat().st_size < 600_000
    last = f"{hosts - 1} on gpu-{hosts - 1:03d}"
    for seen in look_at(lab, [page], widths=(1280, 400)):
        assert (seen["overflow"], seen["active"], seen["broken"]) == (0, 0, [])
        assert seen["height"] < 7500
        assert [plot["name"] for plot in seen["plots"] if plot["width"] > 200] == ["loss", "val/accuracy", "step"]
        assert [row[1:] for row in seen["incidents"]] == [
            ["killed", f"rank {last}", f"Rank {last} was killed by SIGKILL.", "recovered in 6.5 s"]
        ]
        assert seen["splits"] == [pytest.approx([0.24, 0.05, 0.71], abs=0.01)] * (1 + min(hosts, 64))
        assert len(seen["trends"]) == 6 and min(seen["trends"]) > 150
        assert seen["best"] == ["checkpoint_000002 best"]
        assert "goodput" in seen["text"] and "100.0 GiB of 512.0 GiB" in seen["text"]
        for text in (f"{reports:,}", "1 NaN or infinite", f"Can train: {hosts} hosts, over ib0", "fine-tuning"):
            assert text in seen["text"]


def test_names_and_lines_stay_text_and_bare_or_old_runs_have_a_page(lab, capsys, tmp_path):
    names = [MARKUP + "h" * 200, "node\x1b[31m"]
    run = MadeUpRun(tmp_path / "<b>run", names).start().train(range(2), lambda step: {MARKUP: step, "note": MARKUP})
    run.add("output", rank=None, host=MARKUP, stream="stdout", text=MARKUP + "\udc80" + "x" * 5000)
    run.add("checkpoint", name=MARKUP, metrics={MARKUP: 1}).add("phase", name=MARKUP).add("stall", text=MARKUP)
    run.measure().add("stuck", text=f"{MARKUP}\n{MARKUP}").add("slow", text=MARKUP)
    (run.folder / "network.json").write_text(network_of(names, outcome=drop_if(lambda *_: True)))
    folders = [
        run.kill(0).end("failed", error=MARKUP),
        MadeUpRun(tmp_path / "bare").close(),
        ROOT / "tests" / "data" / "run-format-1",
    ]
    pages = [page_of(capsys, folder, tmp_path / f"{number}.html") for number, folder in enumerate(folders)]
    odd, bare, old = seen = look_at(lab, pages)
    assert [(page["overflow"], page["active"]) for page in seen] == [(0, 0)] * 3
    assert odd["plots"][0]["name"] == MARKUP
    assert odd["text"].startswith("<b>run failed")
    assert f"[{MARKUP}] {MARKUP}?xxx" in odd["text"]
    assert bare["text"].startswith("bare dead")
    assert "Can train: 1 host, over loopback" in old["text"]


def test_the_doctors_page_shows_the_broken_links_on_3_hosts_and_on_200(lab, capsys, tmp_path):
    networks.workers_cut_off(lab)
    assert [result.code for result in lab.run_each(f"{DOCTOR} --html page.html")] == [1, 1, 1]
    names = [f"gpu-{number:03d}" for number in range(200)]
    (tmp_path / "saved").write_text(network_of(names, outcome=drop_if(lambda source, target, to: target == 50)))
    trainwire(capsys, "doctor", "--from", tmp_path / "saved", "--html", tmp_path / "large.html")
    small, large = look_at(lab, [lab.hosts[2].folder / "page.html", tmp_path / "large.html"])
    assert "Cannot train: node2 and node3 cannot reach each other." in small["text"]
    assert "ip saddr 10.77.0.3" in small["text"]
    assert small["broken"] == ["no answer"] * 2
    assert {cell.partition(" → ")[2] for cell in large["broken"]} == {"gpu-050: no answer"}
