#!/usr/bin/env python3
"""Compares the Rust API, as `cargo doc --no-deps -p allring` shows it, with crates/allring/api.txt.

A line that is gone would break somebody's program. `--update` records additions.
"""

import html
import re
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PAGES, RECORD = ROOT / "target/doc/allring", ROOT / "crates/allring/api.txt"

DECLARATION = re.compile(r'<pre class="rust item-decl">(.*?)</pre>', re.S)
HEADER = re.compile(r'<h([34]) class="code-header">(.*?)</h\1>', re.S)
FIELD = re.compile(r'<span id="structfield\.[^>]*>.*?<code>(.*?)</code>', re.S)
# Traits of the compiler's own, which come and go with its version.
UNSTABLE = re.compile(r"\b(Freeze|StructuralPartialEq|TrivialClone|UnsafeUnpin)\b")
# Other crates answer for the members of these.
BORROWED = {"struct.bf16", "struct.f16", "type.Result"}


def plain(markup: str) -> str:
    text = html.unescape(re.sub(r"<[^>]*>", "", markup.replace("<div", " <div")))
    text = " ".join(text.replace("ⓘ", "").split())
    return text.replace("( ", "(").replace(", )", ")").rstrip(",")


def promises(page: Path) -> Iterator[str]:
    markup = page.read_text().split('id="blanket-implementations"')[0]
    # The standard library answers for the methods of a slice, which come through `Deref`.
    markup = re.sub(
        r'id="deref-methods-%5B.*?(?=id="trait-implementations")', "", markup, flags=re.S
    )
    if page.stem in BORROWED:
        markup = markup.split("</pre>")[0] + "</pre>"
    for declaration in DECLARATION.findall(markup):
        text = plain(declaration)
        # Fields and variants are listed one by one, so only a closed set is a promise as a whole.
        is_open = "non_exhaustive" in text or "private fields" in text or "trait " in text
        yield text.split(" {")[0] if is_open else text
    yield from map(plain, FIELD.findall(markup))
    in_trait = False
    for level, header in HEADER.findall(markup):
        text = plain(header)
        if level == "3":
            in_trait = " for " in text
        # A trait fixes the functions of its implementations.
        if not (UNSTABLE.search(text) or level == "4" and in_trait and "fn " in text):
            yield text


def with_self(line: str) -> str:
    """For a type from another crate, rustdoc shows its name where the source has `Self`."""
    return re.sub(r"^(\w+\.(\w+): .* -> )\2$", r"\1Self", line)


def main() -> None:
    # Pages for paths through private modules only redirect, and lie in folders.
    pages = PAGES.glob("*.*.html")
    found = {with_self(f"{page.stem}: {line}") for page in pages for line in promises(page)}
    recorded = set(map(with_self, RECORD.read_text().splitlines()))
    # That a type lacks a trait is no promise.
    found = {line for line in found if not re.search(r"impl(<.*?>)? !", line)}
    if broken := sorted(recorded - found):
        sys.exit("\n".join(["The Rust API has lost:", *broken]))
    if sys.argv[1:] == ["--update"]:
        RECORD.write_text("".join(f"{line}\n" for line in sorted(found)))
    elif added := sorted(found - recorded):
        sys.exit("\n".join(["If these are to be kept for ever, run with --update:", *added]))


if __name__ == "__main__":
    main()
