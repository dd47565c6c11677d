"""A LoRA run as an adapter for peft."""

from pathlib import Path
from typing import Any

from safetensors.torch import save_file

from pcformer.config.lora import TARGETS
from pcformer.console import say
from pcformer.data.translation import source_prefix
from pcformer.errors import UserError, require
from pcformer.loading.adapter import ADAPTER_WEIGHTS
from pcformer.loading.card import model_card
from pcformer.loading.families.family import Weights
from pcformer.loading.hub_cache import ADAPTER_FILE
from pcformer.loading.published import GENERATION_FILE, PublishedModel, quiet_transformers
from pcformer.loading.run import SavedRun, frozen_base
from pcformer.loading.to_transformers import TransformersExport
from pcformer.model.decoder import PredictiveDecoderLayer
from pcformer.model.lora import is_adapter, updates_in
from pcformer.runs.files import write_json, write_text
from pcformer.runs.weights import load_weights

_TASK_TYPES = {"AutoModelForCausalLM": "CAUSAL_LM", "AutoModelForSeq2SeqLM": "SEQ_2_SEQ_LM"}
_MERGED = "Use --format transformers, which exports the whole model."
_USE = """It is a LoRA adapter. peft loads it together with its base model:

```python
from peft import {auto_class}
from transformers import AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained("path/to/this/folder")
model = {auto_class}.from_pretrained("path/to/this/folder")
```
"""


class PeftExport:
    """Refuses a run that its adapter alone would not reproduce."""

    def __init__(self, run: SavedRun) -> None:
        self.run, origin = run, run.started_from
        require(run.config.model.lora.rank, f"{run.name} was not trained with model.lora.rank. {_MERGED}")
        require(origin and origin.frozen, f"{run.name} is an export; give the run that it was made from.")
        self.weights, base = load_weights(run.folder), frozen_base(run.folder, run.config.model)
        if not isinstance(base, PublishedModel) or base.adapter is not None:
            raise UserError(f"{run.name} started from a run or an adapter, which peft cannot take as a base. {_MERGED}")
        self.base, others = base, [name for name in self.weights if not is_adapter(name)]
        require(not others, f"{run.name} trained more than LoRA, such as {''.join(others[:1])}. {_MERGED}")
        built_in = (run.layer or "").endswith(PredictiveDecoderLayer.__name__)
        require(built_in, f"{run.name} has a layer of your own, which an adapter cannot hold. {_MERGED}")

    def write(self, folder: Path) -> None:
        """A local base is named without its folders, since an export holds no local path."""
        from peft import LoraConfig

        base, lora = self.base, self.run.config.model.lora
        assert lora.rank is not None
        name = base.name if base.revision else f"./{base.folder.resolve().name}"
        LoraConfig(
            task_type=_TASK_TYPES[base.family.auto_class],
            base_model_name_or_path=name,
            revision=base.revision,
            inference_mode=True,
            r=lora.rank,
            lora_alpha=int(lora.alpha) if lora.alpha % 1 == 0 else lora.alpha,  # type: ignore[arg-type]
            lora_dropout=lora.dropout,
            target_modules=lora.target_names,
            fan_in_fan_out=base.family.stores_transposed,
        ).save_pretrained(str(folder))
        save_file(self._their_weights(), folder / ADAPTER_WEIGHTS[0], {"format": "pt"})
        self._write_tokenizer_and_card(folder)
        if not base.revision:
            say(f"The adapter names its base as {name}. If that moves, set base_model_name_or_path in {ADAPTER_FILE}.")

    def reload(self, folder: Path) -> tuple[Any, Any]:
        """The base with this adapter, unmerged, as peft loads it, and the adapter's tokenizer."""
        from peft import PeftModel
        from transformers import AutoTokenizer

        model, _ = self.base.their_model(self.base.family.auto_class)
        adapted = PeftModel.from_pretrained(model, folder, torch_device="cpu", strict_adapter_check="error")
        return adapted, AutoTokenizer.from_pretrained(folder, trust_remote_code=False)

    def _write_tokenizer_and_card(self, folder: Path) -> None:
        """The tokenizer carries the chat template that the run was trained with."""
        whole = TransformersExport(self.run)
        with quiet_transformers():
            whole.tokenizer.save_pretrained(folder)
        write_json(folder / GENERATION_FILE, whole.generation_settings())
        use = _USE.format(auto_class=self.base.family.auto_class.replace("AutoModel", "AutoPeftModel"))
        if prefix := source_prefix(self.run.config.data) if whole.prefix_ids else "":
            use += f"\nBegin each source with `{prefix}`.\n"
        write_text(folder / "README.md", model_card(self.run.folder, use, "peft"))

    def _their_weights(self) -> Weights:
        links = self.base.family.links(self.base.their_config)
        theirs: Weights = {}
        for module, projection, a, b in updates_in(self.weights):
            stack, layers, index, part = module.split(".", 3)
            [link] = (link for link in links if link.ours == f"{stack}.{layers}.{{}}.{part}")
            [name] = (name for name in link.theirs if name.rpartition(".")[2] in TARGETS[projection])
            prefix = f"base_model.model.{name.format(index)}"
            theirs |= {f"{prefix}.lora_A.weight": a, f"{prefix}.lora_B.weight": link.in_their_order(b).contiguous()}
        return theirs
