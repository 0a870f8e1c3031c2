"""The commands, snippets and links in the docs, taken from the docs themselves."""

import inspect
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from textwrap import indent

import nbformat
import pytest
import torch
from typer.main import get_command
from typer.testing import CliRunner

from edmsound.audio import write_audio
from edmsound.benchmarks import all_benchmarks
from edmsound.cli import app
from edmsound.solvers import euler
from edmsound.synthetic import synthesise

ROOT = Path(__file__).resolve().parent.parent
PAGES = [
    *ROOT.glob("*.md"),
    *ROOT.glob("nbs/*.ipynb"),
    *ROOT.glob("data/*.md"),
    *ROOT.glob("edmsound/models/*/README.md"),
]
COMMANDS, BENCHMARKS = get_command(app).commands, all_benchmarks()

# These need the internet or a GPU, or would run this test. They are parsed here, and other tests run them on stand-ins.
PARSED_ONLY = re.compile(r"edmsound fetch|--preset paper-|^make ")


def prose(page):
    if page.suffix == ".md":
        return page.read_text(encoding="utf-8")
    return "\n\n".join(cell.source for cell in nbformat.read(page, 4).cells if cell.cell_type == "markdown")


def blocks(page):
    return re.findall(r"(?ms)^```(sh|bash|python)\n(.*?)^```", prose(page))


def reduced(text):
    text = re.sub(r"--minutes [\d.]+", "--steps 1", re.sub(r"minutes=[\d.]+", "steps=1", text))
    text = re.sub(r"(--seconds|--extend) \d\d+", r"\1 3", text)
    text = re.sub(r"(--count |count=)\d+", r"\g<1>2", text)
    return re.sub(r"edmsound run .*", r"\g<0> --count 2", re.sub(r"(edmsound\.run\(.*)\)", r"\1, count=2)", text))


def call(line):
    program, *words = shlex.split(reduced(line), comments=True)
    if program == "torchrun":
        on_cpu = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
        subprocess.run([Path(sys.executable).with_name(program), *words], env=on_cpu, check=True, timeout=300)
    else:
        result = CliRunner().invoke(app, words, catch_exceptions=False)
        assert (program, result.exit_code) == ("edmsound", 0), f"{line}\n{result.stderr}"


def follow(page):
    """Do what `page` says, in order and on a small budget. Return its Python names."""
    names = {}
    for language, block in blocks(ROOT / page):
        if language == "python":
            exec(reduced(block), names)
            continue
        for line in block.replace("\\\n", " ").splitlines():
            if not PARSED_ONLY.search(line):
                call(line)
    return names


@pytest.fixture
def workplace(sounds, tmp_path, monkeypatch):
    shutil.copytree(sounds, tmp_path / "sounds")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_the_readme(workplace):
    follow("README.md")
    assert len(list(workplace.glob("barks/*/*.wav"))) == 2 and len(list(workplace.glob("clips/*/*.wav"))) == 4
    assert "clap" in (workplace / "first-run/report.html").read_text(encoding="utf-8")


def test_the_guide(workplace):
    names = follow("nbs/51_guide.ipynb")
    assert names["found"].folder.labels == ["bird", "knock"] and names["scores"].fad > 0
    assert len(names["findings"].clips) == 4 and len(list(workplace.glob("audit/*.html"))) == 2
    assert (workplace / "shared-model/config.json").is_file()
    assert {path.name for path in workplace.glob("to-share/*")} == {"README.md", "config.json", "model.safetensors"}


def test_the_tutorials_commands(workplace):
    for name, kind in (("bark", "knock"), ("take", "rain")):
        write_audio(f"{name}.wav", synthesise(kind, 0, 2), 22_050)
    follow("nbs/50_tutorial.ipynb")
    assert len(list(workplace.glob("pack/*/*.wav"))) == 4 and (workplace / "audit/audit.html").is_file()


@pytest.mark.parametrize("model", ["foley", "digits"])
def test_a_model_cards_example(workplace, model):
    call(re.search(r"edmsound generate .*", prose(ROOT / f"edmsound/models/{model}/README.md"))[0])
    assert len(list(workplace.glob("*/*/*_*.wav"))) == 10


def test_contributing(workplace):
    start, sigmas = torch.linspace(-2, 2, 6).view(2, 3), torch.tensor([3.0, 1.0, 0.2])
    ours, theirs = (
        solver(lambda x, sigma: x.tanh(), start, sigmas) for solver in (follow("CONTRIBUTING.md")["ddim"], euler)
    )
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: page.relative_to(ROOT).as_posix())
def test_commands_parse_and_links_lead_somewhere(page):
    shell = "\n".join(block for language, block in blocks(page) if language != "python").replace("\\\n", " ")
    for line in re.findall(r"(?m)\bedmsound(?:\.cli)? ([a-z][^|>&\n]*)", shell):
        name, *words = shlex.split(line, comments=True)
        COMMANDS[name].make_context(name, words)
    for name, rest in re.findall(
        r"(?m)(?:`|^ {4})edmsound ([a-z]+)([^`\n]*)", f"{prose(page)}\n{indent(shell, '    ')}"
    ):
        options = {option for parameter in COMMANDS[name].params for option in parameter.opts}
        assert set(re.findall(r"--[\w-]+", rest)) <= options | {"--help"}, rest
        if name == "bench" and (benchmark := re.match(r" ([a-z][\w-]*)", rest)):
            inspect.signature(BENCHMARKS[benchmark[1]]).bind_partial(**dict(re.findall(r"--set (\w+)=(\S+)", rest)))
    for target in re.findall(r"(?m)^make (\w+)", shell):
        subprocess.run(
            ["make", "--dry-run", "--old-file", ".venv/.installed", target], cwd=ROOT, check=True, capture_output=True
        )
    text = re.sub(r"(?s)```.*?```|`[^`\n]*`|\$\$.*?\$\$|\$[^$\n]*\$", "", prose(page))
    links = re.findall(r"\]\((?![a-z]+:|#)([^)#\s]+)", text)
    assert [link for link in links if not (page.parent / link).exists()] == []
