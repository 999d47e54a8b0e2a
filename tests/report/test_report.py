"""The page of a real run, and of copies that were changed, in headless Chromium."""

import json
import math
import os
import re
import shutil
import socket
from collections import Counter
from pathlib import Path
from statistics import fmean

import pytest
from filelock import FileLock
from scipy import stats

from localrl import RunError, run, write_report
from localrl.commands.run import pipeline
from localrl.recipe import yaml_io
from localrl.report import page as rendering
from localrl.report import viewer
from tests.support.commands import in_new_process, localrl
from tests.support.written_runs import build, quickstart, write_run

pytestmark = pytest.mark.slow

KEY = "sk-proj-0123456789abcdefghijklmnop"
SAYS_IF_TORCH_LOADED = "import atexit, sys; atexit.register(lambda: print('torch' in sys.modules))"


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("chromium is not on the PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def visit(browser):
    """Whatever a test does with a page, the page must ask for nothing but itself, and log no error."""
    context, opened, events = browser.new_context(has_touch=True), [], []
    context.on("request", lambda request: events.append(request.url))
    context.on("console", lambda message: events.append(message.text))

    def open_page(path, width=1200):
        page = context.new_page()
        page.set_viewport_size({"width": width, "height": 800})
        opened.append(Path(path).as_uri())
        page.goto(opened[-1])
        return page

    yield open_page
    context.close()
    assert events == opened


@pytest.fixture
def copy(tiny_run, tmp_path):
    return shutil.copytree(tiny_run, tmp_path / "copy")


@pytest.fixture
def written(tmp_path):
    """A run with the quickstart's results, which takes no training."""
    return write_run(tmp_path / "quickstart", quickstart(), [build("merged"), build("gguf-q8_0")])


def rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def save(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


def change(path, **values):
    """Replaces top-level keys of a JSON or YAML file."""
    path.write_text(json.dumps(yaml_io.parse(path.read_text(), "") | values))


def table(page, name):
    cells = "rows => rows.map(row => [...row.cells].map(cell => cell.textContent.trim()))"
    return page.locator(f"table.{name} tbody tr").evaluate_all(cells)


def charts(page):
    return page.locator("figure h3").all_inner_texts()


def harness_calls(episode):
    return sum(turn["harness"] for turn in episode["turns"])


def test_a_run_ends_with_a_page_of_its_scores(tiny_run, visit):
    page, scores = visit(tiny_run / "report.html"), json.loads((tiny_run / "summary.json").read_text())["eval"]
    expected = []
    for split in ("seen", "unseen"):
        for model, name in (("base", "Base"), ("sft", "SFT"), ("grpo", "GRPO")):
            score = scores[model]["splits"][split]
            rate = "{:.1%} {:.1%} to {:.1%}".format(score["success"], *score["interval"])
            expected.append([split, name, rate, f"{score['harness_calls']:.2f}"])
    assert [[row[0], row[1], row[3], row[5]] for row in table(page, "scores")] == expected
    assert {"Success", "Harness calls, by action", "Reward terms", "SFT loss"} <= set(charts(page))
    assert "call_budget" in page.locator("figure", has_text="Reward terms").locator(".legend").inner_text()
    entries = json.loads((tiny_run / "grpo/experience.json").read_text())["entries"]
    assert sum(int(text.split()[0]) for text in page.locator("#experience summary b").all_inner_texts()) == len(entries)
    assert "still going" not in page.inner_text("body")


def test_differences_and_kinds_agree_with_the_episodes(copy, visit):
    before, after = (rows(copy / f"episodes/eval-{model}.jsonl") for model in ("sft", "grpo"))
    for episodes, marks in ((before, "1100000-"), (after, "10111101")):
        for episode, mark in zip(episodes, marks, strict=False):
            episode["ending"] = {"1": "won", "0": "lost", "-": "failed"}[mark]
    save(copy / "episodes/eval-sft.jsonl", before)
    save(copy / "episodes/eval-grpo.jsonl", after)
    page = visit(write_report(copy))
    low, high = stats.ttest_rel([1, 0, 1, 1, 1, 1, 0], [1, 1, 0, 0, 0, 0, 0]).confidence_interval()
    points = f"+42.9 {100 * low:+.1f} to {min(100 * high, 100):+.1f}".replace("-", "\N{MINUS SIGN}")
    row = table(page, "differences")[1]
    assert row[:6] == ["seen", "GRPO \N{MINUS SIGN} SFT", "7", points, "4", "1"]
    fewer = fmean(harness_calls(a) - harness_calls(b) for a, b in zip(after[:7], before[:7], strict=True))
    assert float(row[6].split()[0].replace("\N{MINUS SIGN}", "-")) == pytest.approx(fewer, abs=0.005)
    kind, tasks, *_, last = table(page, "kinds")[0]
    wins = [episode["ending"] == "won" for episode in after[:8] if episode["task"]["kind"] == kind]
    assert (int(tasks), last.split()[0]) == (len(wins), f"{fmean(wins):.0%}")
    page.get_by_text("Newly lost").last.click()
    visible = page.locator(".selection").first.locator(".task:visible").all_inner_texts()
    assert [text for text in visible if text.endswith(" seen")] == [f"{after[1]['task']['id']} seen"]


def test_a_task_is_shown_side_by_side_with_its_harness_calls_marked(tiny_run, visit):
    page, played = visit(tiny_run / "report.html"), rows(tiny_run / "episodes/eval-sft.jsonl")
    episode = max(played, key=harness_calls)
    task_view = page.locator(".task_view", has=page.locator(".task", has_text=episode["task"]["id"])).first
    task_view.evaluate("element => element.open = true")
    base, sft, grpo = (column.bounding_box() for column in task_view.locator(".column").all())
    assert base["y"] == sft["y"] == grpo["y"] and base["x"] < sft["x"] < grpo["x"]
    marked = task_view.locator(".column").nth(1).locator("li.call .reply").all_text_contents()
    assert marked == [turn["message"]["content"] for turn in episode["turns"] if turn["harness"]] != []


def test_it_fits_a_phone_and_follows_the_dark_setting(tiny_run, visit):
    page = visit(tiny_run / "report.html", width=360)
    page.locator("details").evaluate_all("all => all.forEach(one => one.open = true)")
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    brightness = "Number(getComputedStyle(document.body).backgroundColor.match(/\\d+/)[0])"
    assert page.evaluate(brightness) > 200
    page.emulate_media(color_scheme="dark")
    assert page.evaluate(brightness) < 50


def test_a_phones_first_screen_has_both_splits_and_the_verdict(written, visit):
    page = visit(write_report(written), width=390)
    assert page.locator(".tile h3").all_inner_texts() == ["GRPO, 120 seen tasks", "GRPO, 24 unseen tasks"]
    assert page.locator(".pair b").all_inner_texts() == ["100%", "1.00", "33.3%", "1.12"]
    verdict = page.locator(".verdict")
    assert "much worse on unseen" in verdict.inner_text()
    assert verdict.bounding_box()["y"] + verdict.bounding_box()["height"] < 844


def test_a_tap_on_a_chart_gives_that_steps_figures(written, visit):
    page = visit(write_report(written), width=390)
    plot, tips = page.locator("figure", has_text="Needless calls").locator(".plot"), page.locator(".tip:visible")
    assert tips.count() == 0
    plot.tap()
    assert tips.all_inner_texts() == ["Step 11\nneedless calls: 0.364"]
    plot.tap(position={"x": 2, "y": 20})
    assert tips.all_inner_texts() == ["Step 2\nneedless calls: 2"]


@pytest.mark.parametrize("width", [390, 1200])
def test_a_table_says_so_just_when_it_hides_columns(written, visit, width):
    states = """all => all.map(frame => [
        frame.scrollWidth > frame.clientWidth + 1, frame.firstElementChild.offsetTop - frame.offsetTop > 20])"""
    hides, says = zip(*visit(write_report(written), width).locator(".table:visible").evaluate_all(states), strict=True)
    assert hides == says and any(hides) == (width == 390)


def test_wasted_calls_are_counted_marked_and_filtered(written, visit):
    page = visit(write_report(written))
    assert [row for row in table(page, "waste") if row[1] != "Base"] == [
        ["seen", "SFT", "360", "28", "56", "not measured"],
        ["seen", "GRPO", "120", "0", "28", "2"],
        ["unseen", "SFT", "72", "0", "not known", "not measured"],
        ["unseen", "GRPO", "27", "3", "not known", "4"],
    ]
    page.locator(".filters label", has_text="Wasted calls 37 tasks").click()
    assert page.locator(".task_view:visible").count() == 37
    assert Counter(page.locator(".task_view:visible .column:last-child .why").all_text_contents()) == {
        "This task needs no call.": 28,
        "Needless in hindsight: without it, the next actions lose 0.02 nats.": 6,
        "It told nothing new, and changed nothing.": 3,
    }


def test_a_filter_counts_all_its_tasks_and_says_how_many_are_shown(written, visit, monkeypatch):
    page = visit(write_report(written))
    page.locator(".filters label", has_text="Fewer calls 144 tasks").click()
    assert page.locator(".task_view:visible").count() == 144
    monkeypatch.setattr(viewer, "_MOST_TASKS", 20)
    page = visit(write_report(written))
    (label := page.locator(".filters label", has_text="Wasted calls")).click()
    assert label.inner_text() == f"Wasted calls {page.locator('.task_view:visible').count()} shown of 37 tasks"


def test_export_names_a_build_with_its_path_and_a_command(written, visit):
    page = visit(write_report(written))
    assert page.inner_text(".usage h3") == "Use the gguf-q8_0 build"
    assert page.locator(".usage .command").first.inner_text() == "localrl serve export/gguf/gguf-q8_0.gguf"
    assert str(written.parent) not in page.content()


@pytest.fixture
def listener():
    """An address that nothing may connect to."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield f"http://127.0.0.1:{server.getsockname()[1]}"
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def plant(folder, text):
    """Puts the text everywhere that a model, an environment or a user's names reach."""
    for path in folder.glob("episodes/*.jsonl"):
        episodes = rows(path)
        for episode in episodes:
            episode |= dict.fromkeys(("opening", "system", "error", "reason"), text)
            episode |= {"guidance": {text: text}, "rewards": {text: 1}, "task": {"id": text, "kind": text}}
            for turn in episode["turns"]:
                turn |= {"observation": text, "shown": {text: text}, "action": {"name": text, "arguments": {}}}
                turn["message"] |= {"content": text, "reasoning_content": text}
            episode["turns"][-1]["message"]["tool_calls"] = [{"function": {"name": text, "arguments": {text: text}}}]
        save(path, episodes)
    save(folder / "metrics.jsonl", [row | {"rewards": {text: 1}} for row in rows(folder / "metrics.jsonl")])
    change(folder / "grpo/experience.json", entries=[{"kind": "note", "scope": text, "subject": "", "text": text}])
    change(folder / "summary.json", export={"builds": [{"name": text, "ok": False, "problems": [text]}]})


def test_html_in_a_models_output_stays_text(copy, visit, listener):
    text = (
        f'"\'></pre></title></svg><img src="{listener}/a"><script>document.title="ran"</script><!-- {{{{ 7*7 }}}} &lt;'
    )
    plant(copy, text)
    page = visit(write_report(copy))
    page.locator("details").evaluate_all("all => all.forEach(one => one.open = true)")
    assert page.locator("img, script, [src]").count() == 0
    assert page.title() == "copy · localrl report"
    assert page.locator(".answer").first.inner_text() == text
    assert page.locator(".reply").first.inner_text().startswith(text)
    assert table(page, "entries")[0][0] == table(page, "builds")[0][0] == text
    assert page.locator("footer").is_visible()


def test_the_policy_would_stop_markup_that_got_through(tiny_run, browser, listener, tmp_path):
    markup = f'<img src="{listener}/a"><link rel="stylesheet" href="{listener}/b"><script>document.title="ran"</script>'
    (tmp_path / "page.html").write_text((tiny_run / "report.html").read_text().replace("<main>", f"<main>{markup}"))
    with browser.new_page() as page:
        page.goto((tmp_path / "page.html").as_uri())
        assert (page.locator("img").count(), page.title()) == (1, "tiny · localrl report")


def test_secrets_and_this_machines_paths_are_left_out(copy, apprentice, monkeypatch):
    monkeypatch.setenv("TEACHER", "open-sesame")
    change(copy / "recipe.yaml", sft={"teacher": {"api_key_env": "TEACHER"}, "data": ["/mnt/my disk/chats.json"]})
    plant(copy, f"{KEY} open-sesame {copy}/a.py {Path.home()}/b.py /home/ada/c.py /app/main.py \ud800")
    text = write_report(copy).path.read_text()
    for private in (KEY, "open-sesame", str(copy.parent), str(apprentice.parent), "/home/", "my disk"):
        assert private not in text
    assert "[redacted] [redacted] …/a.py …/b.py …/c.py /app/main.py ?" in text
    assert "…/chats.json" in text


def test_20000_episodes_give_a_page_under_10_mb(copy, visit):
    """Those that could be shown are far too long for it, in the character that escaping lengthens most."""
    short = rows(copy / "episodes/grpo-000001.jsonl")[0]
    turn = short["turns"][0] | {"observation": '"' * 600, "message": {"content": '"' * 600}, "tokens": None}
    long = short | {"turns": [turn] * 100}
    shutil.rmtree(copy / "episodes")
    (copy / "episodes").mkdir()
    scores = json.loads((copy / "summary.json").read_text())["eval"]
    for model, score in scores.items():
        score["splits"]["seen"]["outcomes"], score["splits"]["unseen"]["outcomes"] = "1" * 20, "0" * 20
        save(copy / f"episodes/eval-{model}.jsonl", [long] * 40)
    change(copy / "summary.json", eval=scores)
    last = rows(copy / "metrics.jsonl")[-1]
    save(copy / "metrics.jsonl", [last | {"step": step, "reward": math.sin(step)} for step in range(1, 498)])
    for step in range(1, 498):
        group = [long | {"rewards": {"success": -1}}] * (step % 9 == 1) + [short] * 40
        save(copy / f"episodes/grpo-{step:06d}.jsonl", group[:40])
    report = write_report(copy)
    print(f"The page takes {report.path.stat().st_size:,} bytes.")
    assert 3e6 < report.path.stat().st_size < 10e6
    page = visit(report)
    shown = int(re.search(r"Showing (\d+) of 20,000 episodes", page.inner_text("#episodes"))[1])
    may_repeat = page.locator(".selection", has_text="early and late").locator(".column").count()
    assert 0 <= page.locator(".column").count() - shown <= may_repeat
    assert page.locator(".column").first.locator(".gap").inner_text() == "20 steps left out"
    assert "Neighbouring steps are averaged" in page.inner_text("#training")


def test_a_run_that_is_going_is_only_read(copy, visit):
    def contents():
        return {path: path.read_bytes() for path in copy.rglob("*") if path.is_file() and path.name != "report.html"}

    shutil.rmtree(copy / "grpo/checkpoints")
    (copy / "grpo/checkpoints").mkdir()
    (copy / "grpo/adapter").rename(copy / "grpo/checkpoints/step-000003")
    (copy / "grpo/experience.json").rename(copy / "grpo/checkpoints/step-000003/experience.json")
    change(copy / "summary.json", eval={})
    for path in (copy / "metrics.jsonl", copy / "episodes/grpo-000004.jsonl"):
        path.write_bytes(path.read_bytes()[:-50])
    with FileLock(copy / ".lock"):
        before = contents()
        result = in_new_process("report", copy, prelude=SAYS_IF_TORCH_LOADED)
        assert (result.returncode, result.stdout) == (0, f"Report: {copy / 'report.html'}\nFalse\n")
        assert contents() == before
    page = visit(copy / "report.html")
    text = page.inner_text("body")
    assert all(words in text for words in ("still going", "at step 3 of 4", "the store at GRPO's step 3"))
    assert (table(page, "scores"), page.locator("h4", has_text="SFT").count()) == ([], 0)
    assert page.locator(".selection", has_text="Groups in GRPO").locator(".task_view").count() == 4


def test_a_run_that_has_only_begun(tiny_run, tmp_path, visit):
    shutil.copy(tiny_run / "run.json", tmp_path)
    assert "No training step" in visit(write_report(tmp_path)).inner_text("body")
    shutil.copy(tiny_run / "recipe.yaml", tmp_path)
    stages = visit(write_report(tmp_path)).locator(".stages li").all_inner_texts()
    assert stages == ["SFT to come", "GRPO to come", "Evaluation to come"]


def test_figures_that_are_not_finite_and_episodes_that_are_gone(copy, visit):
    metrics = rows(copy / "metrics.jsonl")
    metrics[-2] |= {"grad_norm": math.inf, "success": math.nan, "calls": {"recall": math.nan}, "reward": None}
    save(copy / "metrics.jsonl", metrics)
    summary = json.loads((copy / "summary.json").read_text())
    for score in (summary["eval"]["grpo"], summary["eval"]["grpo"]["splits"]["seen"]):
        score |= {"harness_calls": math.nan, "interval": [math.nan, math.nan], "tokens": None}
    (copy / "summary.json").write_text(json.dumps(summary))
    shutil.rmtree(copy / "episodes")
    page = visit(report := write_report(copy))
    assert "Some figures are not finite" in report.problems["copy"]
    assert table(page, "scores")[2][5] == "\N{EN DASH}"
    assert [row[2] for row in table(page, "differences")] == ["8"] * 4


def test_a_run_with_neither_sft_nor_grpo_shows_its_comparison_and_export(tiny_recipe, tiny_run, tmp_path, visit):
    start = [f"model.adapter={tiny_run}/grpo/adapter", f"harness.experience_file={tiny_run}/grpo/experience.json"]
    only = ["sft=null", "grpo=null", "eval.models=[start]", "eval.tasks={seen: 4}", "eval.tasks.unseen=0"]
    summary = run(tiny_recipe, [*start, *only, "eval.ablate=true", "export.to=[merged]"], out=tmp_path)
    page = visit(tmp_path / "report.html")
    cells = [[cell["harness"], f"{cell['pass']['1']['success']:.1%}"] for cell in summary["comparison"]["cells"]]
    assert [[row[2], row[3].split()[0]] for row in table(page, "cells")] == cells
    assert "What each action is worth" in page.inner_text("#harnesses")
    (build,), (row,) = summary["export"]["builds"], table(page, "builds")
    assert (row[0], row[5], row[-1]) == ("merged", f"{build['top1']:.1%}", "passed")
    assert "the store that the run was given" in page.inner_text("#experience")
    assert "still going" not in page.inner_text("body")
    assert str(tmp_path.parent) not in page.content()


def test_distillation_in_place_of_grpo(copy, visit):
    (copy / "grpo").rename(copy / "distill")
    (copy / "episodes/eval-grpo.jsonl").rename(copy / "episodes/eval-distill.jsonl")
    scores = json.loads((copy / "summary.json").read_text())["eval"]
    scores["distill"] = scores.pop("grpo")
    change(copy / "summary.json", eval=scores, distill={"kl_before": 0.5, "kl_after": 0.75})
    change(copy / "recipe.yaml", grpo=None, distill={"steps": 1})
    save(copy / "metrics.jsonl", [{"format": 1, "stage": "distill", "step": 1, "kl": 0.6, "seconds": 1.0}])
    page = visit(report := write_report(copy))
    assert charts(page) == ["KL from the teacher"]
    assert table(page, "differences")[1][1] == "Distillation \N{MINUS SIGN} SFT"
    assert "Distillation did not help" in report.problems["copy"]


def test_an_improve_folder_gives_its_best_run(tiny_run, tmp_path, visit):
    shutil.copytree(tiny_run, tmp_path / "rounds/001/run")
    rounds = [{"round": 1, "scores": {"success": 0.75}, "promoted": True, "reason": "It won more."}]
    state = {"format": 1, "best": "rounds/001/run", "start": {"success": 0.5}, "rounds": rounds}
    (tmp_path / "improve.json").write_text(json.dumps(state))
    assert localrl("report", tmp_path).exit_code == 0
    page = visit(tmp_path / "report.html")
    assert table(page, "rounds") == [["start", "50.0%", "", ""], ["1", "75.0%", "yes", "It won more."]]
    assert len(table(page, "scores")) == 6


def test_several_runs_are_paired_by_task(tiny_run, tmp_path, visit):
    other = shutil.copytree(tiny_run, tmp_path / "tiny")
    change(other / "recipe.yaml", seed=7, sft=None)
    episodes = rows(other / "episodes/eval-grpo.jsonl")
    episodes[0]["task"]["id"] = "another"
    save(other / "episodes/eval-grpo.jsonl", episodes[:8][::-1] + episodes[8:])
    assert localrl("report", tiny_run, other, "--out", tmp_path / "pages/both.html").exit_code == 0
    page = visit(tmp_path / "pages/both.html")
    assert table(page, "differing") == [["seed", "0", "7"], ["sft", "set", "null"]]
    tie = [cell.replace("\N{MINUS SIGN}", "-") for cell in table(page, "differences")[0][2:7]]
    assert tie == ["7", "+0.0 -34.8 to +34.8", "0", "0", "+0.00 -0.35 to +0.35"]
    names = [f"{tiny_run.parent.name}/tiny", f"{tmp_path.name}/tiny"]
    assert page.locator("h1").all_inner_texts() == ["2 runs compared", *names]
    assert page.locator("figure").first.locator(".legend li").all_inner_texts() == names
    assert page.evaluate("[...document.links].every(link => document.querySelectorAll(link.hash).length == 1)")


def test_in_a_notebooks_frame_it_is_styled_and_its_links_stay_inside(copy, visit, tmp_path):
    (tmp_path / "notebook.html").write_text(f'<meta charset="utf-8">{write_report(copy)._repr_html_()}')
    frame = visit(tmp_path / "notebook.html").frames[1]
    frame.locator("nav").get_by_role("link", name="Episodes").click()
    assert frame.url == "about:srcdoc#episodes"
    assert frame.locator("h1").evaluate("title => getComputedStyle(title).fontSize") == "30px"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["absent"], "absent does not exist"),
        (["copy/sft"], "copy/sft is not a run folder"),
        (["copy/summary.json"], "is not a run folder"),
        (["copy", "absent"], "absent does not exist"),
        (["copy", "./copy"], "is named twice"),
        (["copy", "--out", "copy/episodes"], "ends in .html"),
        (["copy", "--out", "copy/summary.json"], "ends in .html"),
        (["copy", "--out", "copy/summary.json/page.html"], "Name another file with --out"),
    ],
)
def test_bad_input_exits_with_2_and_writes_nothing(copy, monkeypatch, arguments, cause):
    monkeypatch.chdir(copy.parent)
    before = {path: path.stat().st_mtime_ns for path in copy.parent.rglob("*")}
    result = localrl("report", *arguments)
    assert (result.exit_code, result.stdout) == (2, "")
    assert cause in result.stderr
    assert {path: path.stat().st_mtime_ns for path in copy.parent.rglob("*")} == before


def test_a_page_that_cannot_be_written_does_not_fail_the_run(tiny_recipe, copy, monkeypatch):
    (copy / "report.html").unlink()
    monkeypatch.setattr(rendering, "render", lambda analyses: 1 / 0)
    result = localrl("run", tiny_recipe, "--out", copy)
    assert (result.exit_code, "Report:" in result.stdout) == (0, False)
    assert "warning: The report could not be written: ZeroDivisionError" in result.stderr


def test_a_run_warns_that_grpo_made_the_model_worse(tiny_recipe, copy):
    assert "made the model worse" not in localrl("run", tiny_recipe, "--out", copy).stderr
    for model, ending in (("sft", "won"), ("grpo", "lost")):
        path = copy / f"episodes/eval-{model}.jsonl"
        save(path, [episode | {"ending": ending} for episode in rows(path)])
    result = localrl("run", tiny_recipe, "--out", copy)
    assert (result.exit_code, "warning: GRPO made the model worse." in result.stderr) == (0, True)


def test_a_run_that_fails_leaves_a_page_too(tiny_recipe, tmp_path, monkeypatch):
    def fail(*arguments):
        raise RunError("The server is down.")

    monkeypatch.setattr(pipeline, "_run_stages", fail)
    assert localrl("run", tiny_recipe, "--out", tmp_path).exit_code == 1
    assert "The server is down." in (tmp_path / "report.html").read_text()
    monkeypatch.setattr(pipeline, "_run_stages", lambda *arguments: None)
    assert "error" not in run(tiny_recipe, out=tmp_path)


def test_builds_of_an_earlier_adapter_are_marked(copy):
    (path := copy / "export/check.json").parent.mkdir()
    path.write_text(json.dumps({"format": 1, "builds": [{"name": one, "adapter_digest": one} for one in "ab"]}))
    assert write_report(copy).path.read_text().count("of an earlier adapter") == 1
    os.utime(path, (0, 0))
    assert write_report(copy).path.read_text().count("of an earlier adapter") == 2
