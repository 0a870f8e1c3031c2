"""Build the site: nbdev processes the notebooks, and Quarto renders them with the model cards and the figures."""

import ast
import inspect
import re
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import yaml
from execnb.nbio import mk_cell, read_nb, write_nb
from nbdev.frontmatter import FrontmatterProc
from nbdev.process import Processor
from nbdev.processors import FilterDefaults, populate_language, rm_export, strip_ansi

ROOT = Path(__file__).resolve().parent.parent
SOURCE, STAGE, SITE = ROOT / "nbs", ROOT / "_proc", ROOT / "_docs"
CHAPTER = r"0[0-8]_"
SECTIONS = {  # a page goes in the first section whose pattern starts its name, so a new notebook needs no entry
    "Guides": r"5[01]|CONTRIBUTING|CHANGELOG",
    "The paper": CHAPTER,
    "Measurements": r"5",
    "Model cards": r"model-",
    "The default model": r"04a|2[4-6]",
    "Benchmarks": r"3[5-9]|\w+_benchmarks",
    "Reference": r"",
}
SHOWN_DUNDERS = ("__init__", "__call__")


def describe(node: ast.stmt, lines: list[str]) -> list[str]:
    """Return Markdown for a public function, or a public class with its fields and methods, defined in `lines`."""
    if not isinstance(node, ast.FunctionDef | ast.ClassDef) or (node.name[0] == "_" and node.name not in SHOWN_DUNDERS):
        return []
    first = min(part.lineno for part in [node, *node.decorator_list])
    outline, members = lines[first - 1 : max(node.lineno, node.body[0].lineno - 1)], []
    for member in node.body if isinstance(node, ast.ClassDef) else []:
        outline += lines[member.lineno - 1 : member.end_lineno] if isinstance(member, ast.AnnAssign) else []
        members += describe(member, lines)
    heading = "" if node.col_offset else f"### `{node.name}`"
    signature = textwrap.dedent("\n".join(outline)).removesuffix(":")
    return [heading, f"```{{.python .code-overflow-wrap}}\n{signature}\n```", ast.get_docstring(node) or "", *members]


def api_page() -> str:
    """Return Markdown for the names at the top of the package, each with a link to its notebook."""
    import edmsound

    parts = [
        "# The Python API",
        "Import each of these from `edmsound`. Their notebooks have the types that they return.",
    ]
    for name in edmsound.__all__:
        value = getattr(edmsound, name)
        source = textwrap.dedent(inspect.getsource(value))
        _, *text = describe(ast.parse(source).body[0], source.splitlines())
        notebook = re.search(r"File to edit: \.\./nbs/(\w+\.ipynb)", inspect.getsource(inspect.getmodule(value)))[1]
        parts += [f"## `{name}`", *text, f"[How it works]({notebook})"]
    return "\n\n".join(parts)


def commands_page() -> str:
    """Return typer's Markdown for the command line, less its list of commands, whose summaries it cuts short."""
    command = [sys.executable, "-m", "typer", "edmsound.cli", "utils", "docs", "--name", "edmsound"]
    text = subprocess.check_output([*command, "--title", "Every command and option"], text=True)
    return re.sub(r"(?s)\*\*Commands\*\*:.*?(?=## )", "", text)


class ShowDefinitions(Processor):
    """Show each `#| export` cell as its signatures, with the source folded. `show_doc` would have to run the code."""

    def begin(self):
        for cell in reversed(list(self.nb.cells)):
            if "export" in cell.directives_:
                lines = cell.source.splitlines()
                text = "\n\n".join(part for node in ast.parse(cell.source).body for part in describe(node, lines))
                names = ", ".join(re.findall(r"(?m)^(?:def |class )?(\w+)(?=[(:]| =)", cell.source))
                source = f"````python\n{cell.source.strip()}\n````"
                folded = f"<details><summary>Source of <code>{names}</code></summary>\n\n{source}\n\n</details>"
                only_imports = cell.source.lstrip().startswith(("import ", "from "))
                if not only_imports:
                    self.nb.cells.insert(cell.idx_, mk_cell(f"{text}\n\n{folded}", "markdown"))


class Processors(FilterDefaults):
    def base_procs(self):
        return [FrontmatterProc, ShowDefinitions, populate_language, strip_ansi, rm_export]


def site_links(markdown: str) -> str:
    """Point links that work in the repository at the site's pages, which all lie in one folder."""
    markdown = re.sub(r"\]\((\.\./|nbs/)", "](", markdown)
    return re.sub(r"\]\(edmsound/models/([\w-]+)/README\.md", r"](model-\1.md", markdown)


def stage_notebook(path: Path) -> None:
    notebook = read_nb(path)
    if re.match(CHAPTER, path.name):  # chapters refer to one another by number
        notebook.cells[0].source = notebook.cells[0].source.replace("# ", f"# {path.name[1]}. ", 1)
    Processors()(notebook)
    for cell in notebook.cells:
        if cell.cell_type == "markdown":
            cell.source = site_links(cell.source)
    write_nb(notebook, STAGE / path.name)


def sidebar(pages: list[str]) -> list[object]:
    """Sort `pages` into `SECTIONS`."""
    contents = {title: [] for title in SECTIONS}
    for page in pages:
        contents[next(title for title, pattern in SECTIONS.items() if re.match(pattern, page))].append(page)
    listed = [{"section": title, "contents": pages} for title, pages in contents.items()]
    return [{"text": "Overview", "href": "index.ipynb"}, *listed]


def mend(html: str) -> str:
    """Drop the widget libraries that Quarto loads from a CDN for any HTML output, and tidy its MathML."""
    html = re.sub(r'<script[^>]*(src="https://[^>]*>|>define\(.jquery.[^<]*)</script>', "", html)
    html = re.sub(r"<msup>(<mi>.</mi>)<mo>′</mo></msup>", r"<mrow>\1<mi>′</mi></mrow>", html)  # or it is raised twice
    return html.replace("<mo>\u2061</mo></mrow><mi>", '<mspace width="0.17em"></mspace></mrow><mi>')  # after "log"


def build() -> None:
    shutil.rmtree(STAGE, ignore_errors=True)
    shutil.copytree(SOURCE, STAGE, ignore=shutil.ignore_patterns("*.ipynb", ".*"))
    for folder in ("figures", "data"):
        shutil.copytree(ROOT / folder, STAGE / folder, dirs_exist_ok=True)
    cards = {f"model-{path.parent.name}.md": path for path in sorted(ROOT.glob("edmsound/models/*/README.md"))}
    documents = cards | {name: ROOT / name for name in ("CONTRIBUTING.md", "CHANGELOG.md")}
    for name, path in documents.items():
        text = re.sub(r"(?s)\A---\n.*?\n---\n", "", path.read_text(encoding="utf-8"))  # the Hub's metadata
        (STAGE / name).write_text(site_links(text), encoding="utf-8")
    written = {"commands.md": commands_page(), "api.md": api_page()}
    for name, text in written.items():
        (STAGE / name).write_text(text, encoding="utf-8")
    for path in sorted(SOURCE.glob("*.ipynb")):
        stage_notebook(path)

    numbered = sorted(path.name for path in SOURCE.glob("[0-9]*.ipynb"))
    listing = {
        "project": {"render": ["./*.ipynb", "./*.md"]},
        "website": {"sidebar": {"contents": sidebar([*written, *numbered, *documents])}},
    }
    (STAGE / "sidebar.yml").write_text(yaml.safe_dump(listing), encoding="utf-8")
    subprocess.run(["quarto", "render", "--no-execute"], cwd=STAGE, check=True)
    for page in (STAGE / SITE.name).glob("*.html"):
        page.write_text(mend(page.read_text(encoding="utf-8")), encoding="utf-8")
    shutil.rmtree(SITE, ignore_errors=True)
    shutil.move(STAGE / SITE.name, SITE)
    print(
        f"The site is in {SITE.name}/. Its search needs a server: python -m http.server --bind localhost -d {SITE.name}"
    )
