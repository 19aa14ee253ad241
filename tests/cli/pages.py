"""The code in a page of the docs."""

import shlex
from typing import NamedTuple

from markdown_it import MarkdownIt

SCRIPTS = {
    "python tools/train_net.py": "hdc-venice train",
    "python tools/test_net.py": "hdc-venice test",
}


class Snippet(NamedTuple):
    """One command of a bash block, or a whole block of any other language."""

    language: str
    code: str


def parse_blocks(page):
    """Return every code block as CommonMark defines them: fenced or indented, at any depth."""
    tokens = MarkdownIt().parse(page.read_text())
    return [Snippet(x.info.strip(), x.content) for x in tokens if x.type in ("fence", "code_block")]


def parse_snippets(page):
    """Return the page's blocks in order, with each bash block split into its commands."""
    snippets = []
    for block in parse_blocks(page):
        if block.language == "bash":
            lines = block.code.replace("\\\n", " ").splitlines()
            snippets += [Snippet("bash", line) for line in lines if split_command(line)]
        else:
            snippets.append(block)
    return snippets


def split_command(line):
    """Return the words of a command line, with `SCRIPTS` replaced by their subcommands."""
    for script, command in SCRIPTS.items():
        line = line.replace(script, command)
    return shlex.split(line, comments=True)


def list_blocks(page, language):
    return [block.code for block in parse_blocks(page) if block.language == language]


def iterate_commands(page):
    for snippet in parse_snippets(page):
        if snippet.language == "bash":
            program, *arguments = split_command(snippet.code)
            if program == "hdc-venice":
                yield arguments
