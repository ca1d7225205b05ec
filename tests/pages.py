"""The documentation's pages, and the code blocks in them."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
PAGES = [README, ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
PYTHON = ("python", "py")


def blocks(page, *languages):
    """Each fenced block's language and text, in order; by default those of every language."""
    found = re.findall(r"^ *```(.*?)\n(.*?)^ *```", page.read_text(), re.DOTALL | re.MULTILINE)
    return [(kind, text) for kind, text in found if kind in languages or not languages]
