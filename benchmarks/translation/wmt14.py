"""A published model's BLEU on newstest2014, searched and scored as in the T5 paper.

    python -m benchmarks.translation.wmt14 $PCFORMER_DATA/wmt14/newstest2014 --out runs/newstest2014 --published 26.7

The translations are kept in --out, so that it can be stopped and resumed. Exits with 1 if the score is more than 0.3
from the published one.
"""

import argparse
import json
import sys
import time
from pathlib import Path

from sacrebleu.metrics import BLEU, CHRF

import pcformer
from pcformer.data.sentences import UNKNOWN, decode_sentence, encode_sentences
from pcformer.decoding.beam import BeamSettings
from pcformer.runs.files import read_json, write_json
from pcformer.tasks.translation import TranslationTask

PARTS = 6
TOLERANCE = 0.3
QUOTES = dict.fromkeys(map(ord, "\u201c\u201d\u201e"), '"')


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", help="the prefix of the test pairs")
    parser.add_argument("--model", default="google-t5/t5-small")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--published", type=float, required=True, help="BLEU with the intl tokeniser")
    arguments = parser.parse_args()
    task = pcformer.load(arguments.model, task=TranslationTask)
    module, split = task.open_data(arguments.data)
    hypotheses, references, seconds = [], [], 0.0
    for part in range(PARTS):
        sources, wanted = zip(*module.pairs(split)[part::PARTS], strict=True)
        if not (path := arguments.out / f"{part}.json").exists():
            start, translator = time.process_time(), task.translator(BeamSettings(beam=4, length_penalty=0.6))
            found = translator.search_ids(encode_sentences(task.codec, sources))
            lines = [decode_sentence(task.codec, ids) for ids in found]
            write_json(path, {"lines": lines, "seconds": time.process_time() - start})
        done = read_json(path)
        hypotheses, references, seconds = hypotheses + done["lines"], [*references, *wanted], seconds + done["seconds"]
    metrics, scores = {"intl": BLEU(tokenize="intl"), "13a": BLEU(), "chrf": CHRF()}, {}
    for name, metric in metrics.items():
        scores[name] = metric.corpus_score(hypotheses, [references]).score
    # T5 writes straight quotes, and many of the references have German ones.
    folded = [[line.translate(QUOTES) for line in lines] for lines in (hypotheses, references)]
    scores["intl_with_straight_quotes"] = metrics["intl"].corpus_score(folded[0], folded[1:]).score
    scores["lines_with_unknown"] = sum(UNKNOWN in line for line in hypotheses)
    signatures = {name: str(metric.get_signature()) for name, metric in metrics.items()}
    print(json.dumps({"lines": len(references), **scores, "core_seconds": seconds, "signatures": signatures}, indent=2))
    return int(abs(scores["intl"] - arguments.published) > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
