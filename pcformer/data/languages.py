"""The ways in which files name a language: de, de-DE, deu_Latn, German, Deutsch."""

import re

_NAMES = {
    "en": "English eng",
    "de": "German Deutsch deu ger",
    "fr": "French Français fra fre",
    "ro": "Romanian Română ron rum",
    "es": "Spanish Español spa",
    "it": "Italian Italiano ita",
    "pt": "Portuguese Português por",
    "nl": "Dutch Nederlands nld dut",
}
LANGUAGES = {code: names.split()[0] for code, names in _NAMES.items()}
"""The English name of each."""
_CODES = {name.casefold(): code for code, names in _NAMES.items() for name in names.split()} | {"englisch": "en"}
_VARIETY = r"(?:[-_](?:[a-z]{2}|\d{3}|latn|cyrl|arab|deva|hans|hant|jpan))+| ?\([^()]+\)"
_TAG = re.compile(rf"([^\W\d_]+)({_VARIETY})?")
_SPACED = re.compile(rf"^({'|'.join(_NAMES)}) (?=[a-z]{{2}}$)")
"""As in "en US". Only for known codes, or any two short words would pass for a language."""


def language_code(language: str) -> str:
    """Without a region or script, as in zh-CN or jpn_Jpan."""
    return re.split("[-_]", language.lower())[0]


def names_language(name: str, language: str) -> bool:
    """Whether a column of this name holds the language. de and de-DE stand for each other, but de-CH and de-DE not."""
    (code, variety), (wanted, wanted_variety) = _parsed(name), _parsed(language)
    return code == wanted and (variety == wanted_variety or not (variety and wanted_variety))


def is_language_header(cells: list[str]) -> bool:
    """Whether the cells name different languages, as fr-FR and es-ES do."""
    parsed = set(map(_parsed, cells))
    return len(parsed) == len(cells) and all(code in _NAMES or (len(code) <= 3 and variety) for code, variety in parsed)


def _parsed(name: str) -> tuple[str, str]:
    """The code, and the region or script if there is one. One that is written out, as "(Austria)", counts as none."""
    name = _SPACED.sub(r"\1-", name.strip().casefold())
    code, variety = tag.groups("") if (tag := _TAG.fullmatch(name)) else (name, "")
    return _CODES.get(code, code), "" if "(" in variety else variety.replace("_", "-")
