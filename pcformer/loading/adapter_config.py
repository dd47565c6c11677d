"""The settings of a PEFT adapter, and the base that they name. Imports no torch."""

import json
from pathlib import Path

from pcformer.config import expand_home
from pcformer.errors import UserError, in_one_line, require
from pcformer.loading.hub_cache import ADAPTER_FILE


class AdapterConfig:
    def __init__(self, folder: Path, name: str) -> None:
        self.folder, self.name = folder, name
        try:
            self.settings = dict(json.loads((folder / ADAPTER_FILE).read_text("utf-8-sig")))
        except (OSError, TypeError, ValueError) as error:
            raise UserError(f"Cannot read the {ADAPTER_FILE} of {name}: {in_one_line(error):.200}") from None

    @property
    def base_name(self) -> str:
        """A relative path counts from the working folder, as in peft, or else from the folder above the adapter."""
        name = self.settings.get("base_model_name_or_path")
        require(
            name and isinstance(name, str),
            f"The adapter {self.name} names no model; set base_model_name_or_path in its {ADAPTER_FILE}.",
        )
        beside = self.folder.resolve().parent / str(name)
        return str(beside if beside.is_dir() and not expand_home(str(name)).is_dir() else name)

    @property
    def base_revision(self) -> str | None:
        return self.settings.get("revision")
