"""Lays the site out as the repository is, so that the same relative links work in both."""

import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).resolve().parents[1]


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Returns the theme's files, the pages, and the files of the repository that those link to."""
    pages = [ROOT / "README.md", ROOT / "CHANGELOG.md", *ROOT.glob("docs/*.md")]
    linked = {
        (page.parent / target).resolve()
        for page in pages
        for target in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text())
    }
    ours = [
        File.generated(config, str(path.relative_to(ROOT)), abs_src_path=str(path))
        for path in sorted({*pages, *linked})
        if path.is_file()
    ]
    return Files([*(file for file in files if file.src_dir != config.docs_dir), *ours])
