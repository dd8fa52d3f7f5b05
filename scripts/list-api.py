#!/usr/bin/env python3
"""Prints the public API, for comparing with the listings in api/.

list-api.py rust target/doc/chipfork     from `cargo doc -p chipfork --all-features`
list-api.py commands target/debug        from the built commands' help
"""

import html
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

COMMANDS = ["chipfork", "search", "chipcp", "gpt2", "bench"]
# Other crates' items, which theirs promise.
REEXPORTS = {"Pod", "f16", "bf16"}
AUTO_TRAITS = ("Send", "Sync")


def text(markup: str) -> str:
    markup = re.sub(r"<summary.*?</summary>|<a [^>]*class=\"tooltip\".*?</a>", "", markup)
    markup = re.sub(r"</?div[^>]*>", " ", markup)
    words = html.unescape(re.sub(r"<[^>]+>", "", markup))
    words = re.sub(r"// (Required|Provided|some) .*|/\*.*?\*/", "", words)
    return " ".join(words.split()).replace("( ", "(").replace(", )", ")")


def headers(page: str, start: str) -> list[tuple[str, str]]:
    """The level and text of each heading of code in one section."""
    section = page.partition(f'id="{start}"')[2].partition("<h2 ")[0]
    found = re.findall(r'<h([34]) class="code-header">(.*?)</h\1>', section, re.DOTALL)
    return [(level, text(markup)) for level, markup in found]


def members(body: str) -> Iterator[str]:
    """The fields, variants or methods between an item's braces."""
    depth, member = 0, ""
    for piece in re.split(r"(->|[][(){}<>,;])", body.replace("{ ... }", "(provided);")):
        depth += (piece in tuple("([{<")) - (piece in tuple(")]}>"))
        if depth == 0 and piece in (",", ";"):
            yield member.strip()
            member = ""
        else:
            member += piece
    if member.strip():
        yield member.strip()


def item(page: str) -> Iterator[str]:
    declaration = re.search(r'<pre class="rust item-decl">(.*?)</pre>', page, re.DOTALL)
    if declaration is not None:
        head, _, body = text(declaration[1]).partition(" {")
        yield head
        yield from (f"    {member}" for member in members(body.removesuffix("}")))
    # By their bounds, not by the files that hold them.
    methods, block = [], ""
    for level, line in headers(page, "implementations-list"):
        if level == "3":
            block = line
        else:
            methods.append(f"    {block}: {line}")
    yield from sorted(methods)
    for section in "trait-implementations-list", "implementors-list", "foreign-impls":
        yield from (f"    {line}" for level, line in headers(page, section) if level == "3")
    for _, line in headers(page, "synthetic-implementations-list"):
        if any(f" {name} for " in line for name in AUTO_TRAITS):
            yield f"    {line}"


def rust(folder: Path) -> Iterator[str]:
    for path in sorted(folder.rglob("*.*.html")):
        page, name = path.read_text(), path.name.split(".")[1]
        if 'http-equiv="refresh"' not in page:
            yield "::".join(["\nchipfork", *path.relative_to(folder).parent.parts, name])
            yield from [] if name in REEXPORTS else (f"  {line}" for line in item(page))


def commands(folder: Path, *words: str) -> Iterator[str]:
    command = [str(folder / words[0]), *words[1:], "-h"]
    usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    yield "\n" + " ".join(words)
    sections = re.findall(r"^(\w+):\n((?:  .*\n)+)", usage, re.MULTILINE)
    for heading, block in sorted(sections, key=lambda section: section[0] == "Commands"):
        names = re.findall(r"^ {2,6}(\S+(?: \S+)*?)(?:  |$)", block, re.MULTILINE)
        if heading == "Commands":
            for name in (name for name in names if name != "help"):
                yield from commands(folder, *words, name)
        else:
            yield from (f"  {name}" for name in names)


def main() -> None:
    match sys.argv[1:]:
        case ["rust", folder]:
            lines = list(rust(Path(folder)))
        case ["commands", folder]:
            lines = [line for name in COMMANDS for line in commands(Path(folder), name)]
        case _:
            sys.exit(__doc__)
    print("\n".join(lines).lstrip())


if __name__ == "__main__":
    main()
