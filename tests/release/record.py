"""Record a release. Run it with that release's package, or the records would prove nothing:

PYTHONPATH=CHECKOUT_OF_6d23e2b python -P tests/release/record.py folders outputs
PYTHONPATH=CHECKOUT_OF_9fc3974 python -P tests/release/record.py curves memories exports manual
"""

import json
import re
import shutil
import sys
from contextlib import chdir, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from lightning.pytorch import Callback

import pcformer
import tests

# The package comes from the release's checkout, and these cases from the one that holds this script.
tests.__path__ = [str(Path(__file__).resolve().parents[1])]

from tests.fixtures import made_up  # noqa: E402
from tests.release import cases, stored  # noqa: E402

KEPT = {"out": "run", "train.steps": 8, "train.decay": "constant"}
ONE_LAYER = KEPT | {"model.layers": 1}
LONGER = ONE_LAYER | {"train.steps": 120}  # Until what the model writes depends on its input.
RUNS = {
    "memories": LONGER | {cases.P + "memory": "recall", cases.P + "working_memory": 2, cases.P + "precision": True},
    "jsonl": ONE_LAYER | {"data.train": "train.jsonl", "data.valid": "valid.jsonl"},
    "published": KEPT | {"model.pretrained": "gpt2-tiny"},
    "interrupted": ONE_LAYER | {"train.decay": "linear", "model.dropout": 0.1, "log.every": 1} | cases.SAMPLING,
    "fluent": LONGER | {"task": "translation"},
}
TRANSLATOR = {"model.width": 24, "train.steps": 500, "train.batch_tokens": 768, "train.decay": "linear"}


class Interrupt(Callback):
    def on_train_batch_end(self, trainer, module, *_):
        trainer.should_stop = module.step == 3


def write(path, data):
    Path(path).write_text(json.dumps(data, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")


@contextmanager
def kept_in(folder):
    """Works in a scratch folder, and keeps it with relative paths."""
    with TemporaryDirectory() as scratch, chdir(scratch):
        yield
        for path in filter(Path.is_file, list(Path().rglob("*"))):
            if path.name == ".lock" or path.suffix == ".html":
                path.unlink()
            elif path.suffix in (".yaml", ".json", ".csv", ".md", ".log"):
                path.write_bytes(path.read_bytes().replace(f"{Path.cwd()}/".encode(), b""))
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(".", folder)


def tiny_gpt2(folder):
    import torch
    import transformers
    from tokenizers import ByteLevelBPETokenizer

    torch.manual_seed(0)
    shape = {"n_embd": 8, "n_layer": 1, "n_head": 2, "n_positions": 48, "initializer_range": 0.3}
    config = transformers.GPT2Config(vocab_size=280, bos_token_id=0, eos_token_id=0, **shape)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    pieces = ByteLevelBPETokenizer()
    pieces.train(["train.txt"], 280, special_tokens=["<|endoftext|>"], show_progress=False)
    pieces.save(f"{folder}/tokenizer.json", pretty=False)


def run(name):
    settings = cases.TINY | cases.write_data(RUNS[name].get("task", "language"))
    if name == "published":
        tiny_gpt2("gpt2-tiny")
        settings = {key: value for key, value in settings.items() if not key.startswith(("model.", "data.vocab"))}
    if name == "jsonl":
        for path in list(Path().glob("*.txt")):
            lines = path.read_text(encoding="utf-8").splitlines()
            rows = [*lines[:-2], "", "\n".join(lines[-2:]), "the fox\n"]
            made_up.write_lines(path.with_suffix(".jsonl"), [json.dumps({"text": row}) for row in rows])
            path.unlink()
    settings |= RUNS[name]
    with suppress(pcformer.RunStopped):
        pcformer.fit(pcformer.load_config(overrides=settings), callbacks=[Interrupt()] * (name == "interrupted"))
    with TemporaryDirectory() as scratch:
        shutil.copytree("run", scratch, dirs_exist_ok=True)
        steps = settings["train.steps"] + 4 * (name != "interrupted")
        summary = pcformer.fit(pcformer.load_config("run/config.yaml", {"out": scratch, "train.steps": steps}))
    write("resumed.json", {"step": summary["step"], "loss": summary["valid"]["loss"]})


def folders():
    for name in RUNS:
        with kept_in(cases.FOLDERS / name):
            run(name)
    with kept_in(cases.FOLDERS / "export"):
        pcformer.export(cases.FOLDERS / "memories" / "run", "out")
    for command in cases.EXPERIMENTS:
        with kept_in(cases.FOLDERS / command):
            if command != "probe":
                made_up.episodes(Path("train.npz"), 8)
                made_up.episodes(Path("valid.npz"), 2)
            write("printed.json", cases.experiment(command))


def curves():
    """Adds the missing curves, and keeps those of earlier releases."""
    recorded = cases.read(cases.HERE / "curves.json")
    for name in [name for name in cases.CURVES if name not in recorded]:
        with TemporaryDirectory() as scratch, chdir(scratch):
            recorded[name] = cases.curve(name)
    write(cases.HERE / "curves.json", recorded)


def outputs():
    write(cases.HERE / "outputs.json", cases.outputs())


def translator(out):
    """One that translates well, so that a correction changes one word and no near tie decides the rest."""
    with TemporaryDirectory() as scratch, chdir(scratch):
        settings = cases.TINY | cases.write_data("translation") | ONE_LAYER | TRANSLATOR
        made_up.parallel(Path("train"), 2000)
        pcformer.fit(pcformer.load_config(overrides=settings))
        pcformer.export("run", out)


def memories():
    with kept_in(stored.MEMORIES):
        translator(Path("translator").resolve())
        for name in stored.READERS:
            stored.write_document_memory(name)
        stored.write_corrections()
        behaviour = {name: stored.with_document_memory(name) for name in stored.READERS}
        write("behaviour.json", behaviour | {"corrections": stored.with_corrections()})


def exports():
    with kept_in(stored.EXPORTS):
        for name, (run, _) in stored.EXPORTED.items():
            pcformer.export(run, name, "transformers")
        write("behaviour.json", {name: stored.in_transformers(name) for name in stored.EXPORTED})


def manual():
    commands = re.findall(r"^  (\w+) ", cases.printed("--help"), re.MULTILINE)
    flags = {command: " ".join(cases.flags(command)) for command in commands}
    write(cases.HERE / "manual.json", {"commands": flags, "settings": cases.defaults()})


if __name__ == "__main__":
    parts = {part.__name__: part for part in (folders, curves, outputs, memories, exports, manual)}
    for part in sys.argv[1:]:
        parts[part]()
