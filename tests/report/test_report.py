"""The joint report, over copies of one small run whose configs and verdicts are rewritten."""

import base64
import csv
import html.parser
import json
import re
import shutil
import subprocess
from xml.etree import ElementTree

import numpy as np
import pytest
from markdown_it import MarkdownIt

from arobust.attacks.threats import CONVEX_BALLS, THREATS
from arobust.cli import main
from arobust.config import config_files, keys, parsing
from arobust.evaluation import suites
from arobust.report.render import text_formats
from arobust.runs import records
from arobust.runtime import files
from tests.helpers import snapshot, tiny_flags

NAMES = ("<script>", "=1+1", "a_b&c", "$x^{2$ %|*[é]~#")
COLUMNS = {
    column.name: records.as_json(column.info)
    for column in suites.find("paper").columns_for([kind(0.1) for kind in map(THREATS.get, CONVEX_BALLS)], 10)
}


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("template")
    assert main([*tiny_flags(train__method="vanilla", eval__corruptions=True), f"--workdir={workdir}"]) == 0
    return workdir


def edit(path, **changes):
    files.write_json(path, files.read_json(path) | changes)


@pytest.fixture
def add_run(template, tmp_path):
    def add(name, robust, config="cifar10_pvtv2:trades", seed=0, eps=None, **overrides):
        """A CIFAR-10 run under the suite `paper`, whose first `robust` of 10,000 images survive."""
        run = shutil.copytree(template, tmp_path / "runs" / name)
        settings = parsing.override(config_files.load_settings(config), {"seed": seed, **overrides})
        files.write_json(run / "config.json", keys.nested(settings))
        [folder], order = run.glob("evaluations/*"), np.arange(10_000)
        verdicts = {"label": order % 10, "clean": order < 8000} | dict.fromkeys(COLUMNS, order < robust)
        files.write_arrays(folder / "verdicts.npz", verdicts)
        radii = settings.eval.radii | (eps or {})
        accuracy = {name: verdicts[name].mean() for name in ("clean", *COLUMNS)} | {"worst_case": robust / 1e4}
        figures = {"accuracy": accuracy, "intervals": dict.fromkeys(accuracy, (0, 1)), "columns": COLUMNS}
        figures["preprocessing"] = {"image_size": settings.data.image_size, "crop_fraction": 1, "exif_rotation": True}
        figures |= {"dataset": settings.data.name, "suite": "paper", "eps": radii, "examples": 10_000, "seed": seed}
        edit(folder / "results.json", **figures)
        return run

    return add


def report(tmp_path):
    assert main(["report", str(tmp_path / "runs")]) == 0
    return read_csv(tmp_path / "runs" / "report.csv")


def read_csv(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


class Page(html.parser.HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.texts, self.links = set(), [], []
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, text):
        self.texts.append(text)


def test_rows_are_ranked_with_ties_seeds_and_the_papers_figures(add_run, tmp_path):
    add_run("vit", 3001, "cifar10_vit:trades")
    add_run("pvt-seed0", 3990)
    add_run("pvt-seed1", 4010, seed=1)
    add_run("short", 3000, "cifar10_vgg:nodecay", **{"train.epochs": 5})
    add_run("plain", 0, "cifar10_pvtv2:vanilla")
    worst = [line for line in report(tmp_path) if line["column"] == "worst_case"]
    assert [
        [line[key] for key in ("run", "family", "seeds", "best_rank", "worst_rank", "accuracy", "paper")]
        for line in worst
    ] == [
        ["pvt", "hybrid", "2", "1", "1", "0.4", "0.3563"],
        ["vit", "transformer", "1", "2", "3", "0.3001", "0.335"],
        ["short", "CNN", "1", "2", "3", "0.3", ""],
        ["plain", "hybrid", "1", "4", "4", "0.0", ""],
    ]
    assert float(worst[0]["seed_deviation"]) == pytest.approx(0.001 * 2**0.5)
    departures = "train.epochs is 5, not 100; optimizer.weight_decay is 0, not 0.05"
    assert [line["departures"] for line in worst] == ["", "", departures, ""]
    assert [line["significant"] for line in read_csv(tmp_path / "runs/report-tests.csv")].count("False") == 1
    markdown = (tmp_path / "runs/report.md").read_text()
    assert "| 1 | pvt (pvtv2\\_b1\\_cifar) | TRADES (2 seeds) | 766 | 80.0 (paper 88.34) | 80.0 ± 0.0 (" in markdown
    assert "short †" in markdown and "vit †" not in markdown and "Common corruptions (regenerated)" in markdown


@pytest.mark.slow
def test_unlike_radii_and_data_sets_never_share_a_table(add_run, tmp_path):
    add_run("exact", 10)
    add_run("rounded", 10, eps={"linf": 0.031})
    add_run("hundred", 10, "cifar100_pvtv2")
    lines = report(tmp_path)
    assert len({(line["table"], line["run"]) for line in lines}) == len({line["table"] for line in lines}) == 3
    with_papers = [line["column"] for line in lines if line["run"] == "rounded" and line["paper"]]
    assert with_papers == ["clean", "pgd_l2", "dense_pgd_l1"]


def test_unlike_tables_never_share_a_title(add_run, tmp_path):
    add_run("usual", 10)
    add_run("enlarged", 10, **{"data.image_size": 64})
    report(tmp_path)
    titles = re.findall(r"^## .*", (tmp_path / "runs/report.md").read_text(), re.MULTILINE)
    assert sorted(title.rpartition("(")[2] for title in titles) == ["at 32 px)", "at 64 px)"]


def test_a_second_evaluation_gets_a_later_table_without_the_training_again(add_run, tmp_path):
    [folder] = add_run("twice", 10).glob("evaluations/*")
    monitored = {"format_version": 1, "step": 6, "epoch": 2, "train_robust_accuracy": 0.5, "test_robust_accuracy": 0.4}
    (tmp_path / "runs/twice/metrics.jsonl").write_text(json.dumps(monitored) + "\n")
    unattacked = shutil.copytree(folder, folder.with_name("a-first-by-name"))
    verdicts = files.read_arrays(folder / "verdicts.npz")
    files.write_arrays(unattacked / "verdicts.npz", {name: verdicts[name] for name in ("label", "clean")})
    accuracy = {"clean": 0.8, "worst_case": 0.8}
    figures = {"accuracy": accuracy, "intervals": dict.fromkeys(accuracy, (0, 1)), "eps": {}, "columns": {}}
    edit(unattacked / "results.json", evaluation=unattacked.name, **figures)
    report(tmp_path)
    first, second = re.split(r"^## ", (tmp_path / "runs/report.md").read_text(), flags=re.MULTILINE)[1:]
    assert "the paper suite" in first and "no attack" in second
    assert "by epoch" in first and "by epoch" not in second
    assert Page((tmp_path / "runs/report.html").read_text()).texts.count("Weight distributions") == 1


def test_a_repeated_seed_is_not_taken_for_a_second_one(add_run, tmp_path):
    add_run("monday/run", 10)
    add_run("tuesday/run", 10)
    assert {(line["run"], line["seeds"]) for line in report(tmp_path)} == {("monday/run", "1"), ("tuesday/run", "1")}


@pytest.fixture
def odd_names(template, tmp_path):
    for name in NAMES:
        edit(shutil.copytree(template, tmp_path / "runs" / name) / "run.json", class_names=[*NAMES[:1] * 10])
    report(tmp_path)
    return tmp_path / "runs"


def test_names_stay_text_in_every_format(odd_names):
    page = Page((odd_names / "report.html").read_text())
    markdown = Page(MarkdownIt().enable("table").render((odd_names / "report.md").read_text()))
    for parsed in (page, markdown):
        assert not parsed.tags & {"script", "em", "del"}
        assert all(any(text.startswith(name) for text in parsed.texts) for name in NAMES)
    assert page.texts.count("<script>") >= 4  # as a class, under the adversarial examples
    assert len(page.links) > 6 and all(link.startswith("data:image/") for link in page.links)
    for link in (link for link in page.links if "svg" in link[:20]):
        assert ElementTree.fromstring(base64.b64decode(link.partition(",")[2])).find(".//{*}script") is None
    for path in odd_names.glob("*.csv"):
        cells = {cell for line in read_csv(path) for cell in line.values()}
        assert {"'=1+1", "<script>", "a_b&c"} <= cells and "=1+1" not in cells
    assert r"a\_b\&c &" in (odd_names / "report.tex").read_text()


def test_latex_escapes():
    assert (
        text_formats.latex_text("<a>\\b--c\n~") == r"\textless{}a\textgreater{}\textbackslash{}b-{}-c \textasciitilde{}"
    )


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_the_latex_compiles(odd_names):
    source = r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}\input{report.tex}\end{document}"
    done = subprocess.run(["pdflatex", "-halt-on-error", source], cwd=odd_names, capture_output=True, errors="replace")
    assert done.returncode == 0, done.stdout[-1000:]


def test_a_report_replaces_only_a_report(add_run, tmp_path, capsys):
    run = add_run("one", 10)
    (tmp_path / "mine.csv").write_text("mine")
    before = snapshot(tmp_path)
    for words, message in (
        ([run, f"--output={run}"], "that run's own report"),
        ([run, f"--output={tmp_path / 'mine.html'}"], "mine.csv exists"),
        ([run, f"--output={tmp_path / 'mine.csv/a/b'}"], "Not a directory"),
        ([tmp_path / "nowhere"], "does not exist"),
        ([], "needs run directories"),
    ):
        assert main(["report", *map(str, words)]) == 2
        assert re.search(message, capsys.readouterr().err)
    assert snapshot(tmp_path) == before


@pytest.mark.slow
def test_a_run_without_results_is_named_as_left_out(add_run, tmp_path):
    add_run("done", 10)
    shutil.rmtree(add_run("begun", 10) / "evaluations")
    (add_run("damaged", 10) / "config.json").write_text("{")
    assert {line["run"] for line in report(tmp_path)} == {"done"}
    assert re.findall(r"(\w+) is left out", (tmp_path / "runs/report.html").read_text()) == ["begun", "damaged"]


@pytest.mark.slow
def test_sparsity_is_correlated_with_robustness_within_a_method(add_run, tmp_path):
    for index, name in enumerate(("vit", "vgg", "cct", "cvt", "swin")):
        run = add_run(name, 100 * index, f"cifar10_{name}:{'vanilla' if name == 'swin' else 'trades'}")
        summary = files.read_json(run / "analysis.json")["summary"]
        edit(
            run / "analysis.json", summary=summary | {"all": summary["all"] | {"gini": (0.4, 0.6, 0.5, 0.7, 0)[index]}}
        )
    report(tmp_path)
    [line] = re.findall("Spearman.*", (tmp_path / "runs/report.md").read_text())
    assert re.search(r"over 4 TRADES rows: 0.80 \(95% interval -0.8. to 1.00\), not significant", line)
