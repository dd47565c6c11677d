"""What the server behind `forked` does once, so that its processes need not."""

import gc
from importlib import import_module

from pcformer.config import load_config

for name in "pcformer.cli.main", "pcformer.tasks.language", "pcformer.training.fit", "torch._dynamo":
    import_module(name)
load_config(overrides={"seed": 1})
gc.freeze()  # A collection in a child would copy every page.
