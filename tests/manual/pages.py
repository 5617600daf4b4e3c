"""Find the examples on a page. A block with no language is output, or a diagram."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = {path.stem: path for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
# These install, test or measure the project. They take too long to run from a test.
DEVELOPMENT = re.compile(r"(\w+=\S+ |\w+=.*\) )*(pip|make|python -m|pytest) ")


def blocks(page):
    """Pairs of language and text, in order."""
    found = re.findall(r"^```(\w*)\n(.*?)^```", PAGES[page].read_text(), re.DOTALL | re.MULTILINE)
    return [(language, text) for language, text in found if language]


def examples(page):
    """The same, without the development commands."""
    for language, text in blocks(page):
        lines = [x for x in text.splitlines(True) if language != "sh" or not DEVELOPMENT.match(x)]
        if lines:
            yield language, "".join(lines)


def development_commands():
    commands = (text for page in PAGES for language, text in blocks(page) if language == "sh")
    return sorted({x for text in commands for x in text.splitlines() if DEVELOPMENT.match(x)})
