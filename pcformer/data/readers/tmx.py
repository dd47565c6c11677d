"""TMX, the XML format in which translators' tools exchange translation memories."""

import html
import re
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

from pcformer.config import DataConfig
from pcformer.console import say
from pcformer.data.languages import language_code, names_language
from pcformer.data.readers.files import listed, open_file
from pcformer.data.readers.parallel import Pair
from pcformer.errors import UserError, require

_XML_LANGUAGE = "{http://www.w3.org/XML/1998/namespace}lang"
_FORMATTING = {"bpt", "ept", "it", "ph", "ut"}
"""These hold the codes of the original document, such as <b>, and no text."""
_GAP = "\0"  # XML cannot hold it.
"""Marks a code that separates the words on its two sides."""
_BREAK = re.compile(
    r"^\s+$|\\(line|par|tab|cell|[nrt])\b|</?(br|p|div|li|t[dhr]?|lb|w:br|w:tab|text:line-break)\d*\b", re.I
)
_WITHIN_WORD = re.compile(r"\\-|&shy;|\u00ad|softhyphen|^[{}]$|^\{?\\[a-z]|^</|^<[^<>]*[^/]>$|<wbr", re.I)
"""Soft hyphens, and codes that start or end a style."""
_RTF_CHARACTERS = {
    "_": "-",
    "~": "\u00a0",
    "endash": "\u2013",
    "emdash": "\u2014",
    "lquote": "\u2018",
    "rquote": "\u2019",
}
_OMEGAT_TAG = re.compile(r"</?(?!h[1-6]>)[a-zA-Z]+\d+/?>")
"""OmegaT writes its short tags, such as <f0>, as escaped text."""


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
            formatted += _has_codes(source) or _has_codes(target)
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
    """de stands for de-DE as well, and the reverse, but de-CH does not."""
    wanted = language.lower().replace("_", "-")
    names = [name for name in variants if name.replace("_", "-") == wanted]
    names = names or [name for name in variants if language_code(name) == wanted or names_language(name, wanted)]
    require(len(names) < 2, f"{path} has {listed(names)} in one unit; name one in --data.source or --data.target.")
    return variants[names[0]] if names else None


def _has_codes(variant: ElementTree.Element) -> bool:
    return any(_name(part) in _FORMATTING or _OMEGAT_TAG.search(part.text or "") for part in variant.iter())


def _segment(variant: ElementTree.Element) -> str:
    text = "".join(map(_text, variant.iterfind("{*}seg")))
    text = _OMEGAT_TAG.sub(lambda tag: _code(tag[0], stands_alone=tag[0].endswith("/>")), text)
    return re.sub(rf"(?<=[^\s{_GAP}]){_GAP}+(?=\w)", " ", text).replace(_GAP, "")


def _text(element: ElementTree.Element) -> str:
    if _name(element) not in _FORMATTING:
        return (element.text or "") + "".join(_text(child) + (child.tail or "") for child in element)
    if element.get("type", "").removeprefix("x-") in ("lb", "pb", "cb", "br", "tab"):
        return _GAP
    return _code(element.text or "", stands_alone=_name(element) == "ph")


def _code(code: str, stands_alone: bool) -> str:
    """What a code leaves in the text. One that stands alone, such as an image or a variable, separates words."""
    if code.startswith("\\") and code[1:].strip() in _RTF_CHARACTERS:
        return _RTF_CHARACTERS[code[1:].strip()]
    if re.fullmatch(r"&#?\w+;", code) and len(character := html.unescape(code)) == 1:
        return character.replace("\u00ad", "")
    return _GAP if _BREAK.search(code) or (stands_alone and not _WITHIN_WORD.search(code)) else ""


def _name(element: ElementTree.Element) -> str:
    return element.tag.rpartition("}")[2]
