"""The manual. Its examples are taken from the pages, and run as written wherever one process can run them."""

import gzip
import json
import re
import runpy
import shlex
import shutil
from itertools import pairwise
from pathlib import Path

import pytest
import typer
import yaml

import distrec
from distrec.cli import job, main
from distrec.config import manual, search_space, variants
from distrec.config.resolve import flatten_settings, iter_fields, parse_assignments, resolve_config
from distrec.data.demo import generate_interactions
from distrec.data.simulate import RatingSimulator, SimulationConfig
from distrec.data.writing import write_tables
from distrec.runtime import startup
from distrec.serving import messages
from distrec.tasks.model_registry import get_model_spec, list_model_names
from tests.cli.support import run_cli
from tests.conftest import ROOT
from tests.next_item.support import SMALL_MODEL_SETTINGS

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)
# Examples may name the files that `inputs` writes, and this run, without making them first.
RUN = "runs/shop"
# These start Ray or a server, or have a test of their own in which they run as written.
PARSE_ONLY_COMMANDS = {"head", "tune", "serve", "doctor", "demo"}
REMOTE_URI = re.compile(r"(s3|iceberg)://|\bDATA/")
REQUEST_MODELS = {"/v1/recommend": messages.RecommendRequestBody, "/v1/predict": messages.PredictRequestBody}


def test_the_page_of_settings_is_current():
    assert (ROOT / "docs/configuration.md").read_text() == manual.render_manual(), "run python -m distrec.config.manual"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall("^#+ (.*)", BLOCK.sub("", linked.read_text()), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], target


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_settings_in_the_prose_exist(page):
    keys = dict(iter_fields()).keys() | dict(flatten_settings(load_chart_values())).keys()
    sections = {key.partition(".")[0] for key in keys}
    for key in re.findall(r"`(?:--set )?(\w+\.[\w.]+)=", page.read_text()):
        assert key in keys or key.partition(".")[0] not in sections


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples(page, runner):
    for indent, language, text in BLOCK.findall(page.read_text()):
        runner.run_example(language, re.sub(f"(?m)^{indent}", "", text))


@pytest.mark.parametrize(
    ("language", "text", "message"),
    [
        ("sh", "distrec recommend runs/absent", "no model here"),
        ("sh", "distrec serve runs/shop --prot 1", "No such option"),
        ("sh", "distrec models lists s3://shop/registry", "No such command"),
        ("sh", "distrec compare mabsrec:no-graph --events s3://shop/events", "unknown ablation"),
        ("sh", "ray job submit -- python jobs/train_sctd.py \\\n  --set epoch=1", "unknown setting"),
        ("sh", "ray job submit -- python jobs/recommend.py s3://shop/registry", "Missing"),
        ("sh", "python benchmarks/steps.py --step 1", "no --step"),
        ("sh", "make tests", "no target"),
        ("sh", "helm install recs helm/distrec --set storage.url=x", "storage.url"),
        ("sh", "curl localhost/v1/recommend -d '{\"user\": 1}'", "Extra inputs"),
        ("yaml", "network: {wdith: 8}", "unknown setting"),
        ("yaml", "models: {shop: {model: mabsrec, config: {epoch: 1}}}", "unknown setting"),
        ("python", "distrec.lode('runs')", "no attribute"),
    ],
)
def test_a_wrong_example_is_caught(runner, language, text, message):
    with pytest.raises(Exception, match=message):
        runner.run_example(language, text)


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    """A directory of tiny files under the names that the pages use, with a model trained on them."""
    directory = tmp_path_factory.mktemp("inputs")
    events, items = (table.to_pandas() for table in generate_interactions(user_count=60))
    events["user_id"] = events.user_id.str.removeprefix("user-")
    letters = dict(zip(events.item_id.value_counts().index, "ABCDEF", strict=False))
    events["event_type"] = ["purchase" if row % 4 else "view" for row in range(len(events))]
    items["categories"] = items.categories.str.join("|")
    for name, table in {"events": events, "items": items}.items():
        table.replace({"item_id": letters}).to_csv(directory / f"{name}.csv", index=False)
    write_tables(
        directory / "reviews.jsonl",
        RatingSimulator(SimulationConfig(user_count=60, item_count=40, rating_count=600)).generate_events(),
    )
    reviews = (directory / "reviews.jsonl").read_bytes()
    (directory / "reviews.json.gz").write_bytes(gzip.compress(reviews))
    (directory / "pairs.csv").write_text(
        "user_id,item_id\n{user_id},{item_id}\n".format(**json.loads(reviews.splitlines()[0]))
    )
    (directory / "erasure-requests.csv").write_text("user_id\n42\n")
    trained = tmp_path_factory.mktemp("trained") / "run"
    distrec.train(
        "mabsrec", directory / "events.csv", directory / "items.csv", trained, set=SMALL_MODEL_SETTINGS, quiet=True
    )
    return directory, trained


@pytest.fixture
def runner(inputs, tmp_path, monkeypatch, capsys):
    directory, trained = inputs
    shutil.copytree(directory, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    for spec in map(get_model_spec, list_model_names()):
        for key, value in SMALL_MODEL_SETTINGS.items():
            monkeypatch.setitem(spec.defaults, key, value)
    return ExampleRunner(trained, monkeypatch, capsys)


class ExampleRunner:
    """Runs the examples of one page in order, in a directory of its own."""

    def __init__(self, trained, monkeypatch, capsys):
        self.trained, self.monkeypatch, self.capsys = trained, monkeypatch, capsys
        self.namespace = {"distrec": distrec}
        self.config = None
        # What the commands that were only parsed would have written.
        self.skipped_outputs = []

    def run_example(self, language, text):
        if language == "python":
            self.run_python(text)
        elif language == "yaml":
            self.check_yaml(text)
        elif language == "json":
            json.loads(text)
        elif language in ("sh", "bash") or (not language and re.match("(distrec|ray) ", text)):
            for words in iter_commands(text):
                self.run_shell(words)

    def run_python(self, text):
        code = compile(text, "the example", "exec")
        if not (REMOTE_URI.search(re.sub("#.*", "", text)) or re.search(r"workers|engine", text)):
            self.copy_trained_run(text)
            exec(code, self.namespace)

    def check_yaml(self, text):
        """The chart's values, an object for Kubernetes, or a config for the commands that follow."""
        content = yaml.safe_load(text)
        if content.keys() & load_chart_values().keys() - {"ray", "monitoring"}:
            check_values(content)
        elif "apiVersion" not in content:
            resolve_config(content.get("model", "mabsrec"), content)
            self.config = text

    def run_shell(self, words):
        for word in words:
            if re.match("(jobs|benchmarks|infra|helm)/", word):
                assert (ROOT / word).exists(), word
        match words:
            case [program, *arguments] if Path(program).name == "distrec":
                self.run_distrec(arguments)
            case [*_] if "python" in words:
                self.check_script(words[words.index("python") + 1 :])
            case ["make", *targets]:
                known = re.findall(r"(?m)^([\w-]+):", (ROOT / "Makefile").read_text())
                assert all(target in known or "=" in target for target in targets), f"no target {targets}"
            case ["helm", *arguments]:
                check_values(parse_assignments(get_option_values("--set", arguments)))
            case ["curl", *arguments]:
                for body in get_option_values("-d", arguments):
                    REQUEST_MODELS[re.search(r"/v1/\w+", " ".join(arguments))[0]].model_validate_json(body)

    def run_distrec(self, arguments):
        options, config = parse_command(main.app, arguments)
        line = shlex.join(arguments)
        remote = REMOTE_URI.search(line) or not startup.should_run_locally(config, 0)
        if remote or arguments[0] in PARSE_ONLY_COMMANDS or any(path in line for path in self.skipped_outputs):
            self.skipped_outputs += get_option_values("--out", arguments) + get_option_values("--registry", arguments)
            return
        self.copy_trained_run(line)
        if (file := options.get("config")) and not Path(file).exists() and self.config:
            Path(file).write_text(self.config)
        result = run_cli(self.capsys, *arguments)
        assert result.code == 0, f"distrec {line}\n{result.err}"
        assert "Warning" not in result.err

    def check_script(self, words):
        if words[0] == "-m":
            words = [words[1].replace(".", "/"), *words[2:]]
        script, *arguments = words
        if script.startswith("jobs/"):
            with self.monkeypatch.context() as patch:
                patch.setattr(job, "run_command", lambda app: parse_command(app, arguments))
                runpy.run_path(ROOT / script, run_name="__main__")
        elif script.startswith(("benchmarks", "infra")):
            path = ROOT / script
            source = (path / "__main__.py" if path.is_dir() else path.with_suffix(".py")).read_text()
            for option in arguments:
                assert not option.startswith("--") or f'"{option}"' in source, f"{script} has no {option}"
            resolve_config("mabsrec", None, parse_assignments(get_option_values("--set", arguments)))

    def copy_trained_run(self, example):
        if RUN in example and not re.search(rf"out\W+{RUN}\b", example) and not Path(RUN).exists():
            shutil.copytree(self.trained, RUN)


def iter_commands(text):
    """Yield the arguments of each simple command, without variable assignments and redirections."""
    for line in text.replace("\\\n", " ").splitlines():
        lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
        lexer.whitespace_split = True
        words = []
        for word in [*lexer, ";"]:
            if word.strip(lexer.punctuation_chars):
                words += [word] if words or "=" not in word else []
            elif words:
                yield words
                words = []


def get_option_values(option, words):
    return [value for name, value in pairwise(words) if name == option]


def parse_command(app, arguments):
    """A command's options as the real parser reads them, and its settings as the real config does."""
    command = typer.main.get_command(app)
    while hasattr(command, "commands"):
        _, command, arguments = command.resolve_command(typer.Context(command), list(arguments))
    options = command.make_context(command.name, list(arguments)).params
    model, settings = options.get("model") or "mabsrec", parse_assignments(options.get("sets") or [])
    for name, changes in map(variants.parse_variant, options.get("models") or []):
        resolve_config(name, None, settings, changes)
    for end in (
        search_space.list_boundary_settings(search_space.parse_search_space(model, options["space"], {}))
        if options.get("space")
        else []
    ):
        resolve_config(model, None, end)
    return options, resolve_config(model, None, settings)


def load_chart_values():
    return yaml.safe_load((ROOT / "helm/distrec/values.yaml").read_text())


def check_values(values):
    """Each key is one of the chart's, or lies under one that the chart leaves open."""
    for each in values.get("models", {}).values():
        resolve_config(each.get("model", "mabsrec"), each.get("config"))
    for key, _ in flatten_settings(values):
        known = load_chart_values()
        for name in key.split("."):
            if known and isinstance(known, dict):
                assert name in known, f"the chart has no {key}"
                known = known[name]
