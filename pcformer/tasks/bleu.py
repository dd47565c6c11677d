"""sacreBLEU's scores of translations, each with the signature that reproduces it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sacrebleu.metrics import BLEU, CHRF

from pcformer.config import Config, expand_home
from pcformer.console import warn
from pcformer.data.languages import language_code
from pcformer.data.readers.lines import read_lines
from pcformer.data.readers.sources import Split
from pcformer.data.readers.tables import is_table
from pcformer.data.translation import TranslationData
from pcformer.data.typos import UNSPACED
from pcformer.errors import require

# Characters stand in for the words of Japanese and of other scripts without spaces, which would need a dictionary.
_TOKENISERS = dict.fromkeys(["zh", "zho", "cmn", "yue"], "zh") | dict.fromkeys(["ja", "jpn"], "char")
_UNSPACED_SHARE = 0.2


def bleu_tokeniser(references: Sequence[str], language: str) -> str:
    """By the language's code, or else by the script of the references, since a column may have any name."""
    code, text = language_code(language), "".join(references)
    return _TOKENISERS.get(code) or ("char" if len(UNSPACED.findall(text)) > _UNSPACED_SHARE * len(text) else "13a")


def bleu_metrics(hypotheses: Sequence[str], references: Sequence[str], language: str) -> dict[str, Any]:
    # `force` only silences a warning about text that looks tokenised.
    metric = BLEU(tokenize=bleu_tokeniser(references, language), force=True)
    score = metric.corpus_score(hypotheses, [references])
    return {
        "bleu": score.score,
        "signature": str(metric.get_signature()),
        "hypothesis_length": score.sys_len,
        "reference_length": score.ref_len,
    }


def translation_metrics(hypotheses: Sequence[str], references: Sequence[str], language: str) -> dict[str, Any]:
    """BLEU and chrF."""
    bleu, metric = bleu_metrics(hypotheses, references, language), CHRF()
    if not bleu["bleu"] and not bleu_metrics(references, references, language)["bleu"]:
        warn("no reference has four words, so BLEU is 0 even for a perfect translation; go by chrF.")
    chrf = {"chrf": metric.corpus_score(hypotheses, [references]).score, "chrf_signature": str(metric.get_signature())}
    return bleu | chrf | {"sentences": len(references)}


def score_hypotheses(path: str | Path, config: Config, split: Split = "test") -> dict[str, Any]:
    """BLEU and chrF of a file of ready translations, against a split of `config.data`. It needs no model."""
    references = [target for _, target in TranslationData(config).pairs(split)]
    lines = list(read_lines(path))  # UTF-8, as `translate` writes it, whatever the corpus was saved in.
    if is_table(expand_home(path)):
        warn(f"{path} is named like a table, but each whole line is scored as a translation.")
    require(
        len(lines) == len(references),
        f"{path} has {len(lines)} lines, but there are {len(references)} references; "
        "give one line for each, or check --data and --split.",
    )
    return translation_metrics(lines, references, config.data.target)
