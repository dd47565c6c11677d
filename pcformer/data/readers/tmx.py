"""TMX, the XML format in which translators' tools exchange translation memories."""

import re
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

from pcformer.config import DataConfig
from pcformer.console import say
from pcformer.data.readers.files import listed, open_file
from pcformer.data.readers.parallel import Pair, language_code
from pcformer.errors import UserError, require

_XML_LANGUAGE = "{http://www.w3.org/XML/1998/namespace}lang"
_FORMATTING = {"bpt", "ept", "it", "ph", "ut"}
"""These hold the codes of the original document, such as <b>, and no text."""
_PLACEHOLDER = "\0"  # XML cannot hold it.


def read_tmx(path: Path, config: DataConfig) -> list[Pair]:
    """The units that have both languages. If each has a date, the one changed last comes last."""
    dated, languages, units, formatted, repeated = [], set[str](), 0, 0, 0
    used = set[str](), set[str]()
    for unit in _units(path):
        variants = {_language(one): one for one in unit.iterfind("{*}tuv")}
        source, target = (_variant(variants, language, path) for language in (config.source, config.target))
        units, languages = units + 1, languages | {*variants}
        if source is not None and target is not None:
            require(source is not target, f"In {path}, {config.source} and {config.target} name the same text.")
            wanted = _language(source), _language(target)
            for names, name in zip(used, wanted, strict=True):
                names.add(name)
            repeated += sum(_language(one) in wanted for one in unit.iterfind("{*}tuv")) > len(wanted)
            dates = (one.get(name, "") for one in (unit, target) for name in ("creationdate", "changedate"))
            dated.append((max(dates), (_segment(source), _segment(target))))
            formatted += any(_name(part) in _FORMATTING for side in (source, target) for part in side.iter())
    both = f"both {config.source} and {config.target}"
    found = f"Its languages are {listed(sorted(languages))}; set --data.source and --data.target."
    require(dated, f"{path} has no unit with {both}. {found if units else 'Is it a TMX file?'}")
    if len(dated) < units:
        say(f"Left out {units - len(dated):,} of the {units:,} units of {path}, which do not have {both}.")
    for language, names in zip((config.source, config.target), used, strict=True):
        if len(names) > 1:
            say(f"In {path}, {listed(sorted(names))} all count as {language}. To take only one, name it in full.")
    if formatted:
        say(f"Left out the formatting codes in {formatted:,} units of {path}.")
    if repeated:
        say(f"{repeated:,} units of {path} have several texts in one language, and only the last is used.")
    if not (undated := sum(not date for date, _ in dated)):
        dated.sort(key=lambda unit: unit[0])
    elif undated < len(dated):
        say(f"{undated:,} units of {path} have no date, so the order in the file decides which correction is later.")
    return [pair for _, pair in dated]


def _units(path: Path) -> Iterator[ElementTree.Element]:
    with open_file(path) as file:
        try:
            for _, element in ElementTree.iterparse(file):
                if _name(element) == "tu":
                    yield element
                    element.clear()
        except (ElementTree.ParseError, ValueError, LookupError) as error:
            raise UserError(f"{path} is not well-formed XML ({error}); export it again as TMX in UTF-8.") from None


def _language(variant: ElementTree.Element) -> str:
    return variant.get(_XML_LANGUAGE, variant.get("lang", "")).lower()


def _variant(variants: dict[str, ElementTree.Element], language: str, path: Path) -> ElementTree.Element | None:
    """de stands for de-DE as well, but de-CH does not."""
    wanted = language.lower().replace("_", "-")
    names = [name for name in variants if name.replace("_", "-") == wanted]
    names = names or [name for name in variants if language_code(name) == wanted]
    require(len(names) < 2, f"{path} has {listed(names)} in one unit; name one in --data.source or --data.target.")
    return variants[names[0]] if names else None


def _segment(variant: ElementTree.Element) -> str:
    """A placeholder may stand for a line break, so it keeps the words on its two sides apart."""
    text = "".join(map(_text, variant.iterfind("{*}seg")))
    return re.sub(rf"(?<=[^\s{_PLACEHOLDER}]){_PLACEHOLDER}+(?=\w)", " ", text).replace(_PLACEHOLDER, "")


def _text(element: ElementTree.Element) -> str:
    if _name(element) in _FORMATTING:
        return _PLACEHOLDER * (_name(element) == "ph")
    return (element.text or "") + "".join(_text(child) + (child.tail or "") for child in element)


def _name(element: ElementTree.Element) -> str:
    return element.tag.rpartition("}")[2]
