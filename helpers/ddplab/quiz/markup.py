"""An author's prose and code as HTML. Whatever they typed stays text."""

from functools import cache
from html import escape

from markdown_it import MarkdownIt
from pygments.lexers.python import PythonLexer
from pygments.token import Token

from ddplab.quiz.model import BLANK

_COLOURED = {
    Token.Keyword: "keyword",
    Token.Operator.Word: "keyword",
    Token.Operator: "operator",
    Token.Comment: "comment",
    Token.String: "string",
    Token.Number: "number",
    Token.Name.Builtin: "builtin",
    Token.Name.Function: "def",
    Token.Name.Class: "def",
}


@cache
def _markdown() -> MarkdownIt:
    # No HTML, links or images: a question can neither run a script nor fetch anything.
    return MarkdownIt("zero").enable(
        ["backticks", "emphasis", "escape", "fence", "list", "newline"]
    )


def prose(text: str) -> str:
    return _markdown().render(text).strip()


def phrase(text: str) -> str:
    """Prose within one line."""
    return _markdown().renderInline(text)


def highlighted(code: str) -> str:
    """Python code as coloured HTML, in which each blank is an empty `<span data-blank>`."""
    parts = []
    # The lexer needs a last newline, which is then cut off again.
    for start, token, text in PythonLexer().get_tokens_unprocessed(code + "\n"):
        html = BLANK.sub("<span data-blank></span>", escape(text[: len(code) - start]))
        colour = next((name for kind, name in _COLOURED.items() if token in kind), None)
        parts.append(f'<span class="ddp-q-token ddp-q-{colour}">{html}</span>' if colour else html)
    return "".join(parts)
