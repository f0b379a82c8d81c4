"""For MkDocs: the README as the front page, the files that pages link to, and the reference."""

import posixpath
import re
from importlib import import_module
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

_ROOT = Path(__file__).parents[1]
_PUBLIC = (
    "perdure",
    "perdure.models",
    "perdure.events",
    "perdure.gateway",
    "perdure.extending",
    "perdure.testing",
)
_LINK = re.compile(r"(?<=\]\()(?!https?:|#)[^)]+")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    readme = (_ROOT / "README.md").read_text()
    front = _LINK.sub(lambda link: posixpath.relpath(link[0], "docs"), readme)
    files.append(File.generated(config, "index.md", content=front))
    links = {
        link for page in files.documentation_pages() for link in _LINK.findall(page.content_string)
    }
    for link in sorted(link for link in links if link.startswith("../")):
        files.append(File.generated(config, _copy_of(link), content=(_ROOT / link[3:]).read_text()))
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    if page.file.src_uri == "reference.md":
        return markdown + "".join(map(_section, _PUBLIC))
    return _LINK.sub(lambda link: _copy_of(link[0]) if link[0][:3] == "../" else link[0], markdown)


def _copy_of(link: str) -> str:
    """As text, so that a browser shows it."""
    return f"source/{link[3:]}.txt"


def _section(module: str) -> str:
    names = set(import_module(module).__all__)
    names |= {"MCPServer", "ServerOptions"} if module == "perdure" else set()
    return f"\n## {module}\n" + "".join(f"\n::: {module}.{name}\n" for name in sorted(names))
