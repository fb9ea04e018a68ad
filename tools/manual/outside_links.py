"""A MkDocs hook. The site holds only docs/, so a link that leaves it becomes a path to read."""

import posixpath
import re
from typing import Any

LINK = re.compile(r"(?<!!)\[([^\[\]]+)\]\((\.\./[^)#]*)(?:#[^)]*)?\)")


def on_page_markdown(markdown: str, *, page: Any, **_: Any) -> str:
    folder = posixpath.join("docs", posixpath.dirname(page.file.src_uri))

    def rewrite(link: re.Match[str]) -> str:
        text, path = link[1], posixpath.normpath(posixpath.join(folder, link[2]))
        if path.startswith("docs/"):
            return link[0]
        return f"`{path}`" if text.strip("`") == path else f"{text} (`{path}`)"

    return LINK.sub(rewrite, markdown)
