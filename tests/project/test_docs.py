"""The manual's links, commands, snippets, settings and quoted errors, held against the product."""

import ast
import importlib
import json
import re
import shlex
import shutil
import socket
from pathlib import Path

import pytest
import typer

import localrl
from localrl.cli.main import app
from localrl.export.presets import load_presets
from localrl.recipe import paths, yaml_io
from localrl.recipe.loading import load_recipe, resolve
from localrl.rewards.combined import Rewards
from scripts import settings_docs
from tests.support import commands
from tests.support.serving import said, served_script

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]
ARCHITECTURE = ROOT / "docs/explanation/architecture.md"
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
CLI = typer.main.get_command(app)


def blocks(page, language):
    return [body for name, body in FENCE.findall(page.read_text()) if name == language]


def prose(page):
    return FENCE.sub("", page.read_text())


def links(page):
    return [link for link in re.findall(r"\]\(([^)\s]+)\)", prose(page)) if "://" not in link]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def command_lines(page):
    """The arguments of each `localrl` command: those of the blocks, then the whole ones within sentences."""
    lines = [line for block in blocks(page, "sh") for line in block.replace("\\\n", " ").splitlines()]
    spans = re.findall(r"`(localrl [^`]+)`", prose(page))
    lines += [span for span in spans if not is_a_mention(span)]
    for words in (shlex.split(line, comments=True) for line in lines):
        if starts := [n for n, word in enumerate(words) if word in ("localrl", ".venv/bin/localrl", "localrl.cli")]:
            yield words[starts[0] + 1 :]


def is_a_mention(span):
    """It only names a command, or has a placeholder such as RUN."""
    return span.removeprefix("localrl ") in dict(named_commands(CLI)) or re.search(r" [A-Z]{3,}\b", span)


def named_commands(group, prefix=""):
    for name, command in getattr(group, "commands", {}).items():
        yield prefix + name, command
        yield from named_commands(command, f"{prefix}{name} ")


def parsed(arguments):
    """A command's name, and its parameters as the command line reads them."""
    known = dict(named_commands(CLI))
    size = 2 if " ".join(arguments[:2]) in known else 1
    name = " ".join(arguments[:size])
    return name, known[name].make_context(name, arguments[size:]).params


def each_page_with(find):
    pages = [page for page in PAGES if any(find(page))]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.relative_to(ROOT).as_posix())


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    """The files that the manual takes its reader to have."""
    folder = tmp_path_factory.mktemp("inputs")
    chats = [{"instruction": f"Spell {word}.", "output": " ".join(word)} for word in ("cat", "horse", "owl")]
    (folder / "chats.json").write_text(json.dumps(chats))
    with served_script(lambda request: said("Hello."), log=folder / "logs") as server:
        server.client.post("/feedback", body={"id": server.ask("Greet me.").id, "score": 1}, cast_to=object)
    return folder


@pytest.fixture
def reader(inputs, tmp_path, monkeypatch):
    """Works in a folder of its own with no network. A setting may name a file that only training would make."""
    monkeypatch.chdir(shutil.copytree(inputs, tmp_path / "reader"))
    monkeypatch.setattr(paths, "require_existing", lambda raw: None)
    for holder, name in ((socket.socket, "connect"), (socket, "getaddrinfo")):
        monkeypatch.setattr(holder, name, lambda *arguments, **options: pytest.fail("It used the network."))


def require_usable(recipe):
    if recipe.grpo:
        assert set(Rewards(recipe.grpo).state) == set(recipe.grpo.rewards)
    if recipe.export:
        assert load_presets(recipe.export)


def recipe_of(name, given):
    """A run that the manual names is taken to be of the bundled recipe of that name, or else of the quickstart."""
    source = given.get("recipe") or given.get("target") or "quickstart"
    if name not in ("run", "plan", "improve", "init"):
        source = next((part for part in Path(source).parts if part in localrl.recipes()), "quickstart")
    builds = [f"export.to={','.join(given['to'])}"] if given.get("to") else []
    return load_recipe(source, [*(given.get("overrides") or ()), *builds])


def needs_no_model(name, given):
    if name == "data check":
        return not given["recipe"] and not given["model"]
    if name == "data gate":
        return not recipe_of(name, given).gates.judge
    return name in ("recipes", "init", "data convert", "data router")


@each_page_with(links)
def test_links_lead_to_files_and_headings(page):
    def is_broken(link):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        return not target.exists() or (anchor and anchor not in anchors(target))

    assert list(filter(is_broken, links(page))) == []


@each_page_with(command_lines)
def test_commands_are_valid_and_those_that_need_no_model_run(page, reader):
    for arguments in command_lines(page):
        print("localrl", *arguments)
        name, given = parsed(arguments)
        require_usable(recipe_of(name, given))
        if needs_no_model(name, given):
            result = commands.localrl(*arguments)
            assert result.exit_code == 0, result.stderr
            assert all(Path(given[key]).exists() for key in ("out", "folder") if key in given)


@each_page_with(lambda page: blocks(page, "yaml"))
def test_yaml_snippets_are_valid_parts_of_a_recipe(page, reader):
    for code in blocks(page, "python"):
        if named := re.match(r"# (\w+\.py)\n", code):
            Path(named[1]).write_text(code)
    for snippet in blocks(page, "yaml"):
        least = {"model": {"name": "some/model"}, "env": {"name": "household"}, "eval": {}}
        require_usable(resolve(least | yaml_io.parse(snippet, page.name)))


@each_page_with(lambda page: blocks(page, "python"))
def test_python_snippets_compile_and_use_names_that_exist(page):
    for node in (node for code in blocks(page, "python") for node in ast.walk(ast.parse(code))):
        if isinstance(node, ast.ImportFrom):
            assert all(hasattr(importlib.import_module(node.module), alias.name) for alias in node.names)
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "localrl":
            assert node.attr in localrl.__all__


def test_the_manual_has_every_page_command_recipe_and_module():
    readme, manual = PAGES[0], "\n".join(page.read_text() for page in PAGES)
    assert {ROOT / link.partition("#")[0] for link in links(readme)} >= set(PAGES[1:])
    index = ROOT / "docs/README.md"
    assert {index.parent / link.partition("#")[0] for link in links(index)} >= set(ROOT.glob("docs/*/*.md"))
    shown = {parsed(arguments)[0] for page in PAGES for arguments in command_lines(page)}
    assert shown == {name for name, command in named_commands(CLI) if not hasattr(command, "commands")}
    assert [name for name in localrl.recipes() if name not in manual] == []
    layout, package = ARCHITECTURE.read_text(), ROOT / "src/localrl"
    modules = [path.name for path in package.glob("[a-z]*.py")]
    modules += [f"{path.parent.name}/" for path in package.glob("*/__init__.py")]
    assert [name for name in modules if f"`{name}`" not in layout] == []


def test_the_source_files_that_the_architecture_page_names_exist():
    named = re.findall(r"`([\w/]+(?:\.py|/))`", prose(ARCHITECTURE))
    assert "train/grpo/advantages.py" in named
    assert [name for name in named if not (ROOT / "src/localrl" / name).exists()] == []


def test_the_quoted_errors_are_the_programs_own():
    nodes = (node for path in ROOT.glob("src/**/*.py") for node in ast.walk(ast.parse(path.read_text())))
    texts = "\n".join(node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str))
    cells = re.findall(r"^\| (`.*?) \|", (ROOT / "docs/how-to/troubleshooting.md").read_text(), re.MULTILINE)
    quoted = [message for cell in cells for message in re.findall(r"`(.*?)`", cell)]
    assert quoted and [message for message in quoted if message not in texts] == []


def test_the_tables_of_settings_are_up_to_date():
    assert settings_docs.PAGE.read_text() == settings_docs.generated_page(), "Run: python scripts/settings_docs.py"


def test_the_public_fields_of_the_records_exist():
    task, action = localrl.Task("id", "kind"), localrl.Action.command("look")
    records = {
        type(one).__name__: one for one in (task, action, localrl.Turn({}, action, ""), localrl.Episode(task, 1))
    }
    rows = re.findall(r"^\| `([A-Z]\w+)` \| (`.*?) \|", (ROOT / "docs/reference/rewards.md").read_text(), re.MULTILINE)
    assert {record for record, _ in rows} == records.keys()
    for record, names in rows:
        assert [name for name in re.findall(r"\w+", names) if not hasattr(records[record], name)] == []
