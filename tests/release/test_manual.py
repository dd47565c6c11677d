"""What the released manual documents. Names, flags and settings may be added, and none may vanish.

Each line of names.txt is a module and its names, with the keywords that the manual shows in brackets.
`<name>` stands for an instance, where the manual does not say which module has its class.
"""

import re
from importlib import import_module
from inspect import signature
from operator import attrgetter

import numpy as np
import pytest
import torch

import pcformer
from pcformer.config.data import DataConfig
from pcformer.data.corpus import ParallelCorpus, TextCorpus
from tests.release import cases

MANUAL = cases.read(cases.HERE / "manual.json")
NAMES = dict(line.split(": ") for line in (cases.HERE / "names.txt").read_text(encoding="utf-8").splitlines())
# Defaults that were changed on purpose since the release, with their new values.
NEW_DEFAULTS = {"train.lr": 0.012, "train.compile": "auto", "data.reading_version": 3, "log.wandb_project": None}
# Flags that the released --help listed, and that its manual never showed.
UNDOCUMENTED = {"generate": {"--text"}, "probe": {"--no_report", "--tasks"}}

SHAPE = pcformer.ModelConfig(width=8, heads=2)
INSTANCES = {
    **{task: lambda task=task: pcformer.load(cases.FOLDERS / task / "run", "cpu") for task in cases.DATA},
    "stream": lambda: INSTANCES["frames"]().stream(),
    "forecast": lambda: INSTANCES["stream"]().step(dict.fromkeys(["state", "action"], np.zeros(2, "float32"))),
    "corpus": lambda: TextCorpus(DataConfig(train=str(cases.FOLDERS / "language/train.txt"), vocab_size=320)),
    "parallel": lambda: ParallelCorpus(DataConfig(train=str(cases.FOLDERS / "translation/train"), vocab_size=320)),
    "tokens": lambda: INSTANCES["corpus"]().tokens("valid"),
    "probe task": lambda: import_module("pcformer.theory.probes").TASKS["second_to_last"],
    "state": lambda: pcformer.Decoder(SHAPE).start(rows=1),
    "trace": lambda: pcformer.PredictiveDecoderLayer(SHAPE, 0)(torch.zeros(1, 2, 8))[1],
    "decoded": lambda: pcformer.Decoder(SHAPE)(torch.zeros(1, 2, 8)),
}


@pytest.mark.parametrize("home", NAMES)
def test_every_name_is_there_and_takes_its_keywords(home):
    owner = INSTANCES[home[1:-1]]() if home.startswith("<") else import_module(home)
    for name, keywords in re.findall(r"([\w.]+)(?:\((.*?)\))?", NAMES[home]):
        found = attrgetter(name)(owner)
        if keywords:
            signature(found).bind_partial(**dict.fromkeys(keywords.split(",")))


@pytest.mark.parametrize("command", MANUAL["commands"])
def test_a_command_has_all_its_flags(command):
    released = set(MANUAL["commands"][command].split()) - UNDOCUMENTED.get(command, set())
    assert released - set(cases.flags(command)) == set()


def test_every_setting_is_accepted_and_keeps_its_default():
    pcformer.load_config(overrides=MANUAL["settings"])
    defaults = cases.defaults()
    assert {key: defaults[key] for key in MANUAL["settings"]} == MANUAL["settings"] | NEW_DEFAULTS
