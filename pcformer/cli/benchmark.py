"""Score a language model on the benchmarks that papers report."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pcformer.cli.command import Decodes, Measures, flag
from pcformer.cli.memory import Remembers
from pcformer.config import checks
from pcformer.errors import require


@dataclass(kw_only=True)
class BenchmarkCommand(Remembers, Decodes, Measures):
    """Score a language model on tasks of lm-evaluation-harness."""

    settings = "task", "model.drift.", "model.context"
    uses = ("runs/mine --tasks lambada_openai,hellaswag --limit 100", "runs/chat --tasks gsm8k --apply_chat_template")

    tasks: Sequence[str]
    """the harness's names of tasks or groups, or YAML files of tasks"""
    include_path: Path | None = flag(None, metavar="FOLDER")
    """further tasks and groups, which --tasks may then name"""
    num_fewshot: int | None = None
    """solved examples before each question (default: the task's own)"""
    limit: int | None = None
    """score only each task's first examples"""
    apply_chat_template: bool = False
    """put each question in the model's chat template, and each solved example as an earlier turn"""
    system_instruction: str | None = flag(None, metavar="TEXT")
    """a system message before each question"""
    batch_tokens: int = 2048
    """tokens in one pass of the model"""
    memory_file: Path | None = flag(None, metavar="FILE")
    """start each example from the memory in this file, which is left as it is"""

    def check(self) -> None:
        super().check()
        file = self.memory_file
        require(file is None or file.is_file(), f"There is no memory file {file}; `evaluate --memory_file` writes one.")
        checks.at_least(1, self, "", "limit", "batch_tokens")
        checks.at_least(0, self, "", "num_fewshot")

    def execute(self) -> None:
        from pcformer.harness import HarnessLM, benchmark, results_table
        from pcformer.tasks.language import LanguageTask

        task = self.load_run(LanguageTask)
        if self.int8:
            task.pack(int8=True)
        memory = task.open_memory(self.memory_file, self.memory_size) if self.remembers else False
        model = HarnessLM(task, memory, self.batch_tokens)
        chat = self.apply_chat_template, self.system_instruction
        results = benchmark(model, self.tasks, self.num_fewshot, self.limit, self.include_path, *chat)
        self.show(results, [results_table(results)])
