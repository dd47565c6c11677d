"""A MkDocs hook that turns equations into MathML, which browsers render without a script."""

import html
import re

from latex2mathml.converter import convert

# As pymdownx.arithmatex writes them: \(...\) in a span, and \[...\] in a div.
EQUATION = re.compile(r'<(span|div) class="arithmatex">\\[(\[](.*?)\\[)\]]</\1>', re.DOTALL)


def on_page_content(content: str, **_: object) -> str:
    return EQUATION.sub(_as_mathml, content)


def _as_mathml(equation: re.Match[str]) -> str:
    tag, latex = equation[1], html.unescape(equation[2])
    mathml = convert(latex, display="block" if tag == "div" else "inline")
    if unknown := re.findall(r"\\[a-zA-Z]+", mathml):  # The converter would print these as they are.
        raise ValueError(f"latex2mathml does not know {unknown[0]}, in: {latex}")
    return f'<{tag} class="arithmatex">{mathml}</{tag}>'
