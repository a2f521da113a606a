"""What the site has beyond the pages in docs/: the API, the settings' tables, equations, and the examples' sources."""

import dataclasses
import html
import importlib
import pkgutil
import re
import runpy
from collections import defaultdict
from pathlib import Path
from typing import Any

import latex2mathml.converter
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

from hotloop.docstrings import field_docs

ROOT = Path(__file__).parents[2]
FROM_THE_ROOT = {"README.md": "index.md", "CONTRIBUTING.md": "contributing.md", "LICENSE": "licence.txt"}


def public_names() -> dict[str, dict[str, list[str]]]:
    """Each module's names with their members, read from the API page as the tests read them."""
    modules: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for full_name in runpy.run_path(str(ROOT / "tests/promises/public_api.py"))["documented"]():
        module, _, path = full_name.partition(":")
        name, *member = path.split(".")
        modules[module][name] += member
    return modules


def on_config(config: MkDocsConfig) -> None:
    section = next(entry["API"] for entry in config.nav or [] if "API" in entry)
    section += [{module: f"api/{module}.md"} for module in public_names()]


def on_files(files: Files, config: MkDocsConfig) -> None:
    pages = {f"api/{module}.md": api_page(module, names) for module, names in public_names().items()}
    for name, page in FROM_THE_ROOT.items():
        text = (ROOT / name).read_text("utf-8")
        pages[page] = re.sub(r"\]\((?!#|https:)", "](../", text).replace("](../docs/", "](")
    examples = sorted(path.relative_to(ROOT).as_posix() for path in ROOT.glob("examples/**/*.py"))
    for name in examples:
        pages[f"{name}.md"] = f"# {name}\n\n````python\n{(ROOT / name).read_text('utf-8')}````\n"
    links = (f"- [`{name}`]({name.removeprefix('examples/')}.md)" for name in examples)
    pages["examples/index.md"] = "\n".join(["# Examples\n", *links])
    for path, text in pages.items():
        files.append(File.generated(config, path, content=text))


def api_page(module: str, names: dict[str, list[str]]) -> str:
    parts = [f"# {module}"]
    for name, members in names.items():
        # Attributes and fields are explained in their class's docstring.
        kind = getattr(importlib.import_module(module), name)
        fields = getattr(kind, "_fields", ()) or getattr(kind, "__dataclass_fields__", ())
        shown = [member for member in dict.fromkeys(members) if hasattr(kind, member) and member not in fields]
        parts.append(f"::: {module}.{name}\n    options: {{members: {shown}}}")
    return "\n\n".join(parts)


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    markdown = re.sub(r"<!-- include (\S+)#(\S+) -->", lambda found: section_of(*found.groups()), markdown)
    markdown = re.sub(r"<!-- settings (\S+) -->", lambda found: settings_table(found[1]), markdown)
    markdown = re.sub(r"^```math\n(.*?)^```", lambda found: equation(found[1]), markdown, flags=re.M | re.S)
    markdown = re.sub(r"\]\(\.\./([^)#]+)", lambda found: f"]({page_for(found[1])}", markdown)
    return with_links_to_the_api(markdown) if page.file.src_uri == "api.md" else markdown


def page_for(path: str) -> str:
    """The page that stands for a file outside docs/."""
    return FROM_THE_ROOT.get(path) or ("examples/index.md" if path == "examples" else f"{path}.md")


def section_of(page: str, anchor: str) -> str:
    """Its text, up to the next heading."""
    markdown = (ROOT / "docs" / page).read_text("utf-8")
    for heading, text in re.findall(r"^#+ ([^\n]*)\n(.*?)(?=^#|\Z)", markdown, re.M | re.S):
        if heading.lower().replace(" ", "-") == anchor:
            return text.replace("](#", f"]({page}#")
    raise ValueError(f"{page} has no section {anchor!r}.")


def settings_table(name: str) -> str:
    kind = pkgutil.resolve_name(name)
    meanings = {field: text.replace("|", r"\|") for field, text in field_docs(kind).items()}
    rows = [f"| `{field.name}` | `{field.default!r}` | {meanings[field.name]} |" for field in dataclasses.fields(kind)]
    return "\n".join(["", "| Setting | Default | Meaning |", "|---|---|---|", *rows])


def equation(latex: str) -> str:
    """Browsers draw MathML by themselves, so the site needs no script from elsewhere."""
    mathml = latex2mathml.converter.convert(latex, display="block")
    if unknown := re.findall(r"\\\w+", mathml):
        raise ValueError(f"The converter does not know {unknown}, in {latex}")
    return f'<div title="{html.escape(latex.strip())}">{mathml}</div>'


def with_links_to_the_api(markdown: str) -> str:
    lines, module = [], ""
    for line in markdown.splitlines():
        if heading := re.match(r"## `(.*)`", line):
            module = heading[1]
        if line.startswith("| `"):
            names, _, rest = line.partition(" |")
            line = re.sub(r"`(\w+)`", rf"[`\1`][{module}.\1]", names) + " |" + rest
        lines.append(line)
    return "\n".join(lines)
