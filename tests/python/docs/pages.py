"""Finds the commands and the Python snippets in the manual."""

import re
import textwrap
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[3]
PAGES = [
    str(path.relative_to(ROOT))
    for pattern in ("README.md", "docs/*.md", "bench/**/README.md", "deploy/**/*.md", "examples/**/*.md")
    for path in sorted(ROOT.glob(pattern))
]
_FENCE = re.compile(r"^( *)```(\w*)[^\n]*\n(.*?)^\1```", re.MULTILINE | re.DOTALL)
# Quoted text is matched first, so that a # in it starts no comment.
_COMMENT = re.compile(r"""('[^']*'|"[^"]*")|(?:^|\s+)#.*""")


@dataclass(frozen=True)
class Excerpt:
    page: str
    line: int
    text: str
    #: What a `console` block shows a command to print.
    output: str = ""

    def __str__(self):
        return f"{self.page}:{self.line}: {self.text}"


def _blocks(page, source):
    for match in _FENCE.finditer(source):
        yield match[2], Excerpt(page, source.count("\n", 0, match.start(3)) + 1, textwrap.dedent(match[3]))


def _commands_of(block, prompted):
    lines = list(enumerate(block.text.splitlines(), block.line))
    while lines:
        number, text = lines.pop(0)
        while text.endswith("\\"):
            text = text[:-1].rstrip() + " " + lines.pop(0)[1].lstrip()
        while re.match("(for|while|if) ", text) and not re.search(r"\b(done|fi)$", text):
            text += "\n" + lines.pop(0)[1]
        output = ""
        while prompted and lines and not lines[0][1].startswith("$ "):
            output += lines.pop(0)[1] + "\n"
        if text := _COMMENT.sub(r"\1", text.removeprefix("$ ")).strip():
            yield Excerpt(block.page, number, text, output)


def commands(page, source=None):
    """From the shell blocks, with continued lines and loops joined, and comments removed."""
    source = source or (ROOT / page).read_text()
    return [
        command
        for language, block in _blocks(page, source)
        if language in ("sh", "bash", "shell", "console")
        for command in _commands_of(block, prompted=language == "console")
    ]


def prose(source):
    """Without the blocks of code, but with the same line numbers."""
    return _FENCE.sub(lambda match: "\n" * match[0].count("\n"), source)


def mentions(page, source=None):
    """The code that is quoted within sentences and tables."""
    text = prose(source or (ROOT / page).read_text())
    return [
        Excerpt(page, text.count("\n", 0, match.start()) + 1, " ".join(match[1].split()))
        for match in re.finditer("`([^`]+)`", text)
    ]


def snippets(page):
    return [block for language, block in _blocks(page, (ROOT / page).read_text()) if language in ("python", "py")]
