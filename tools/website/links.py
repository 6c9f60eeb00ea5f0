"""Links in Markdown, which are written for the repository, as they must be on the site."""

import posixpath
import re
from collections.abc import Mapping
from urllib.parse import urlsplit

# Code is matched too, so that what looks like a link inside it stays as it is.
_LINK = re.compile(
    r"(?ms)^ *```.*?^ *```|`[^`]+`"
    r"|(?P<image>!?)\[(?P<text>(?:`[^`]+`|[^][`])*)\]\((?P<target>[^)\s]+)\)"
)


def relinked(markdown: str, page: str, public: Mapping[str, str]) -> str:
    """The page with links to the site's own files. A link to any other file becomes its text.

    `page` is its path in the repository, and `public` maps such paths to those on the site.
    """

    def replacement(link: re.Match[str]) -> str:
        if not link["target"]:
            return link[0]
        target = urlsplit(link["target"])
        if target.scheme or target.netloc:  # a picture from elsewhere would be a request
            return link["text"] if link["image"] else link[0]
        if not target.path:
            return link[0]
        path = posixpath.normpath(posixpath.join(posixpath.dirname(page), target.path))
        if path not in public:
            return link["text"]
        relative = posixpath.relpath(f"/{public[path]}", posixpath.dirname(f"/{public[page]}"))
        anchor = f"#{target.fragment}" if target.fragment else ""
        return f"{link['image']}[{link['text']}]({relative}{anchor})"

    return _LINK.sub(replacement, markdown)
