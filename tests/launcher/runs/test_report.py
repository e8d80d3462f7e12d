import html
import json
import re
import shutil
import socket
from dataclasses import replace

import pytest

from psenet.commands import main
from psenet.detection.review import read_review, write_review
from psenet.launcher.runs.checkpoint import parse_manifest
from psenet.launcher.runs.status import Status, write_status
from tests.browser import Browser, needs_browser
from tests.runs import ROOT, manifest, train_here

OLD_RUN = ROOT / "tests" / "fixtures" / "run_v1"
#: Markup, an attribute's end, matplotlib's maths, and glyphs that its font lacks.
AWKWARD = """"'></title></svg><img src=x onerror=alert(1)> $\\frac{$ 出口 &amp;"""
#: As much of that as Windows allows in a name.
AWKWARD_FOLDER = "运行 $_{$ &lt;b&gt;"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Resumed once, with awkward text wherever a user's text can be."""
    folder = tmp_path_factory.mktemp("runs") / AWKWARD_FOLDER
    options = ("data.test.type=GeneratedText", "data.test.length=2", "train_cfg.epoch=1", "train_cfg.lr=0.002")
    train_here(folder, *options, stop_after=2)
    train_here(folder, *options, resume=True)

    review = read_review(folder / "review.json")
    worst = [
        replace(picture, name=AWKWARD, marks=[replace(mark, text=AWKWARD) for mark in picture.marks])
        for picture in review.worst
    ]
    write_review(folder / "review.json", replace(review, worst=worst))
    saved = parse_manifest(manifest(folder), folder)
    saved.config["train_cfg"]["pretrain"] = AWKWARD
    (folder / "checkpoint.json").write_text(saved.to_json())
    return folder


@pytest.fixture
def report(tmp_path):
    def write(*folders):
        assert main(["report", *map(str, folders), "--out", str(tmp_path / "page.html")]) == 0
        return (tmp_path / "page.html").read_text(encoding="utf-8")

    return write


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    browser = Browser(tmp_path_factory.mktemp("profile"))
    yield browser
    browser.close()


def text_of(page):
    return " ".join(html.unescape(re.sub(r"<style.*?</style>|<[^>]*>", " ", page, flags=re.S)).split())


def write_rows(folder, steps, ending=""):
    folder.mkdir(parents=True)
    rows = ({"event": "train", "step": n, "loss": 1 / n + n % 7 / 50, "lr": 1e-3} for n in range(1, steps + 1))
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows) + ending)
    return folder


def write_task_run(folder, best="-error", stops_early=False):
    """As a task's run leaves it, with values of either sign, of any size, and with awkward names."""
    folder.mkdir(parents=True)
    rows = []
    for step in range(1, 41):
        values = {"loss": 2 / step - 1, "reward": -3e7 / step, "tiny": step * 1e-9, AWKWARD: step % 3}
        rows.append({"event": "train", "step": step, **values, "lr": 0.01, "images_per_second": 900, "seconds": 2})
        if step % 10 == 0:
            values = {"accuracy": step / 50, "error": abs(step - 20) * 1e-5 + 2e-5, "odd": float("nan")}
            rows.append({"event": "eval", "step": step, "split": "val", **values, "best": step <= 20})
    rows[-1] |= {"early_stop": True} if stops_early else {}
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "best.json").write_text(json.dumps({"format_version": 1, "step": 20, "metric": best, "value": 2e-5}))
    config = {"task": {"type": "digits:Digits"}, "data": {"batch_size": 8}, "train_cfg": {"epoch": 9, "best": best}}
    saved = replace(parse_manifest(manifest(OLD_RUN), folder), config=config, step=40, epoch=4, iter=0, steps=90)
    (folder / "checkpoint.json").write_text(replace(saved, steps_per_epoch=10).to_json())
    return folder


def test_a_task_gets_a_curve_for_each_value_and_no_word_about_text(tmp_path, report):
    page = report(write_task_run(tmp_path / "digits", stops_early=True))
    assert [html.unescape(title) for title in re.findall('aria-label="([^"]*)"', page)] == [
        *("Loss", "error in evaluation", "accuracy in evaluation", "Learning rate", "Samples a second"),
        *("reward in training", "tiny in training", f"{AWKWARD} in training"),
    ]
    assert "<img" not in page
    assert "-3e+07" in re.search('aria-label="reward in training".*?</svg>', page)[0], "the axis goes below 0"
    text = text_of(page)
    for part in ("Best validation error", "2e-05 step 20", "40 finished early", "1 min 20 s", "type digits:Digits"):
        assert part in text
    assert not re.search(r"hmean|iou|text|image|early_stop", text, re.IGNORECASE)


def test_runs_with_different_metrics_each_stand_by_their_own(tmp_path, run, report):
    text = text_of(report(write_task_run(tmp_path / "a"), write_task_run(tmp_path / "b", "accuracy"), run))
    for part in ("40 of 90", "2e-05 error, step 20", "0.400 accuracy, step 20", "error in evaluation a (val) b (val)"):
        assert part in text
    assert "There are none yet" not in text, "only a detector has pictures to wait for"


def test_it_shows_what_failures_cost_each_run_that_recorded_it(tmp_path, report):
    shaken, older = (write_rows(tmp_path / name, 3) for name in ("shaken", "older"))
    write_status(shaken, Status(restarts=1, repeated_steps=1200, seconds=80, lost_seconds=6))
    text = text_of(report(shaken, older))
    assert "Goodput" in text
    assert text.count("92.5% 1 restart, 1,200 repeated steps") == text.count("%") == 1


def test_one_run_shows_curves_restarts_mistakes_and_config(run, report):
    page = report(run)
    for chart in ("Loss", "Hmean", "Learning rate", "Images a second"):
        assert 'id="restarts"' in re.search(f'aria-label="{chart}".*?</svg>', page)[0]
    text = text_of(page)
    for part in (
        "4 finished",
        "1 resume",
        "0 restarts",
        "Recall by text size",
        "From 2 test images after step 4",
        "lr 0.002",
    ):
        assert part in text


def test_a_users_text_is_shown_as_text(run, report):
    page = report(run, OLD_RUN)
    assert "<img" not in page
    for part in (AWKWARD_FOLDER, f"{AWKWARD} hmean", f"Miss: {AWKWARD}", f"train_cfg.pretrain {AWKWARD}"):
        assert part in text_of(page)


def test_several_runs_are_overlaid_and_the_keys_that_differ_come_first(run, report):
    text = text_of(report(run, OLD_RUN))
    assert f"Learning rate {AWKWARD_FOLDER} run_v1" in text
    differing, shared = text.partition("Differs in")[2].split("What they share")
    assert "train_cfg.lr 0.002 0.001" in differing
    assert "optimizer" not in differing
    assert "data.val.limit" not in differing, "None is the same as not being there"
    assert "optimizer Adam" in shared


def test_runs_with_one_name_are_told_apart(tmp_path, report):
    first, second = (write_rows(tmp_path / parent / "run", 0) for parent in "ab")
    text = text_of(report(first, second, first))
    assert re.search("2 runs compared .* a/run .* b/run", text)


@pytest.mark.parametrize("steps", [0, 1])
def test_a_run_with_no_checkpoint_and_half_a_row_gets_a_report(tmp_path, report, steps):
    text = text_of(report(write_rows(tmp_path / "young", steps, ending='{"event": "train", "st')))
    assert "young has no checkpoint that holds its config yet" in text
    assert ("1.020 mean of the last 1" in text) == bool(steps)


def test_a_long_run_makes_a_small_page(tmp_path, report):
    page = report(write_rows(tmp_path / "long", 50_000))
    assert "50,000" in page
    assert len(page) < 100_000


@pytest.mark.parametrize(
    ("name", "content", "fault"),
    [
        ("review.json", '{"format_version": 1, "worst": 3}', "review.json is damaged"),
        ("review.json", '{"format_version": 3}', "takes a newer psenet"),
        ("checkpoint.json", "{", "checkpoint.json is damaged"),
    ],
)
def test_a_file_that_cannot_be_used_is_named_and_left_out(tmp_path, report, capsys, name, content, fault):
    (write_rows(tmp_path / "run", 0) / name).write_text(content)
    assert fault in report(tmp_path / "run")
    assert fault in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nowhere"], "nowhere: there is no such folder"),
        (["all"], "Give the runs inside it"),
        (["all/run/metrics.jsonl"], "Give its folder"),
        (["all/run", "--out", "all/run/metrics.jsonl"], "ends in .html"),
        (["all/run", "--out", "all/run/metrics.jsonl/page.html"], "cannot write there"),
    ],
)
def test_wrong_input_gets_a_remedy(tmp_path, monkeypatch, capsys, arguments, message):
    write_rows(tmp_path / "all" / "run", 0)
    monkeypatch.chdir(tmp_path)
    assert main(["report", *arguments]) == 2
    assert message in capsys.readouterr().err


def test_an_older_run_gets_a_report_in_its_folder_without_paddle_or_an_extra(tmp_path, python):
    shutil.copytree(OLD_RUN, tmp_path / "old")
    for library in ("paddle", "tensorboardX", "visualdl"):
        (tmp_path / f"{library}.py").write_text("raise SystemExit('imported')")
    python("-m", "psenet", "report", "old").finish()
    assert "backbone.type tiny" in text_of((tmp_path / "old" / "report.html").read_text(encoding="utf-8"))


@needs_browser
def test_the_report_works_in_a_browser_with_no_request_and_no_error(run, report, browser, tmp_path):
    report(run, OLD_RUN)
    script = """(async () => {
        const all = selector => [...document.querySelectorAll(selector)];
        const width = node => node.getBoundingClientRect().width;
        await Promise.all(all("image").map(node => Object.assign(new Image(), {src: node.href.baseVal}).decode()));
        const figure = all(".gallery figure")[0], miss = all(".miss")[0], before = [width(figure), width(miss)];
        figure.querySelector("label").click();
        all("#miss")[0].click();
        return {
            charts: all(".charts svg").filter(width).length,
            names: all("h4 bdi").map(node => node.textContent),
            enlarges: width(figure) > before[0],
            hides: before[1] > 0 && width(miss) == 0,
        };
    })()"""
    visit = browser.visit(tmp_path / "page.html", script)
    assert (visit.requests, visit.errors) == ([], [])
    assert visit.result == {"charts": 6, "names": [AWKWARD] * 2, "enlarges": True, "hides": True}


@needs_browser
def test_the_browser_notices_a_request_and_each_kind_of_error(browser, tmp_path):
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{ours.getsockname()[1]}/logo.png"
        bad = f"<img src='{url}'><svg><polygon points='1,x'/></svg><script>console.error('said'); missing()</script>"
        (tmp_path / "bad.html").write_text(bad)
        visit = browser.visit(tmp_path / "bad.html")
    assert visit.requests == [url]
    for error in ("attribute points", "said", "missing is not defined"):
        assert any(error in text for text in visit.errors), visit.errors
