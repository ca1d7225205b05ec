"""A MkDocs hook that lays the site out as the repository is, so that one link works in both."""

from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[1]
PUBLISHED = (
    "README.md",
    "CONTRIBUTING.md",
    "docs/*.md",
    "figures/*.png",
    "scripts/examples/*.py",
    "pp_bandits/model/builtin.py",
)


def on_files(files: Files, config: MkDocsConfig) -> Files:
    of_theme = [file for file in files if file.src_dir != config.docs_dir]
    paths = [path.relative_to(ROOT) for pattern in PUBLISHED for path in sorted(ROOT.glob(pattern))]
    ours = [File(str(path), str(ROOT), config.site_dir, use_directory_urls=False) for path in paths]
    return Files([*of_theme, *ours])
