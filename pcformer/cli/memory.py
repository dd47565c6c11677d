"""The options of every command that can use a memory of errors, and `chat`."""

import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from pcformer.cli.command import Decodes, OpensRun, flag
from pcformer.console import console, printable, say, warn
from pcformer.data.readers.lines import decode_lines
from pcformer.errors import require


@runtime_checkable
class OpensMemory(Protocol):
    def open_memory(self, file: Path | None = ..., size: int | None = ...) -> Any: ...


@dataclass(kw_only=True)
class Remembers(OpensRun):
    memory: bool = False
    """correct the model with a memory of its errors on what it reads"""
    memory_file: Path | None = flag(None, metavar="FILE")
    """use the memory in this file if it exists, and save it there at the end"""
    memory_size: int | None = None
    """the most tokens that the memory holds (default: its file's, or 32768; in translation 8388608)"""

    @property
    def remembers(self) -> bool:
        return self.memory or self.memory_file is not None or self.memory_size is not None

    def check_out(self, out: Path, *inputs: str | Path | None) -> None:
        """Refuse an --out that is no page or image, or would replace an input or the memory's file."""
        from pcformer.report.page import check_plot_path

        check_plot_path(out, [*inputs, self.memory_file])
        same = self.memory_file is not None and self.memory_file.resolve() == out.resolve()
        require(not same, f"--out and --memory_file both name {out}; change one.")

    @contextmanager
    def opened_memory(self, task: Any, save: bool = True, scored: bool = False) -> Iterator[dict[str, Any]]:
        """The `memory` argument for the task's methods, if there is to be one. It is saved if all goes well."""
        if not self.remembers:
            yield {}
            return
        from pcformer.memory.file import require_writable
        from pcformer.tasks.language import LanguageTask

        require(isinstance(task, OpensMemory), f"--memory does not apply to a {task.config.task} run.")
        options = {"per_document": self.memory_file is None} if isinstance(task, LanguageTask) else {}
        memory = task.open_memory(self.memory_file, self.memory_size, **options)
        save = save and (memory.saves_evaluated_text or not scored)
        if save and self.memory_file is not None:
            require_writable(self.memory_file)
        yield {"memory": memory}
        if memory.forgotten:
            warn(f"the memory is full, and has forgotten {memory.forgotten:,} tokens; --memory_size holds more.")
        if save and self.memory_file is not None:
            memory.save()
            say(f"Saved the memory of {len(memory):,} tokens in {self.memory_file}")


@dataclass(kw_only=True)
class Samples(Remembers, Decodes):
    top_k: int | None = None
    """sample among this many likeliest tokens (default: all)"""
    top_p: float = 1.0
    """sample among the likeliest tokens with this mass"""
    seed: int = 0
    """the same seed gives the same text"""


@dataclass(kw_only=True)
class ChatCommand(Samples):
    """Talk with a model that has a chat template."""

    uses = (
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "HuggingFaceTB/SmolLM2-135M-Instruct --memory_file chat.safetensors",
    )

    system: str | None = None
    """an instruction that stays in the window (default: the template's own)"""
    max_tokens: int = 256
    """the longest reply"""
    temperature: float = 0.7
    """higher is more random, and 0 is greedy"""

    def execute(self) -> None:
        from pcformer.tasks.language import LanguageTask

        task = self.load_run(LanguageTask).pack(self.int8)
        with self.opened_memory(task) as memory:
            chat = task.chat(
                self.system, self.max_tokens, self.temperature, self.top_k, self.top_p, self.seed, **memory
            )
            for turn in _turns(task.input_encoding):
                remarks: list[str] = []
                with suppress(KeyboardInterrupt), closing(chat.stream(turn, remarks.append)) as pieces:
                    for piece in pieces:
                        print(printable(piece), end="", flush=True)
                print(flush=True)
                for remark in remarks:
                    say(remark)
                if self.memory_file is not None:  # A chat often ends by closing the terminal.
                    memory["memory"].save()


def _turns(encoding: str) -> Iterator[str]:
    """Each line that is not blank, until the input ends or Ctrl-C is pressed between replies."""
    lines, typed = decode_lines(sys.stdin.buffer, "stdin", encoding), sys.stdin.isatty()
    if typed:
        say("Type one turn on each line. Ctrl-C stops a reply, and Ctrl-D ends the chat.")
    with suppress(KeyboardInterrupt):
        while True:
            if typed:
                console.print("> ", end="")
            if (line := next(lines, None)) is None:
                break
            if line.strip():
                yield line
    if typed:
        console.print()
