"""lm-evaluation-harness: a language model as its `LM`, and running its tasks."""

import json
import random
import sys
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from copy import deepcopy
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import torch

from pcformer.config import expand_home
from pcformer.console import progress, warn
from pcformer.data.batches import sorted_batches
from pcformer.decoding import scoring
from pcformer.decoding.generation_config import PROCESSED
from pcformer.decoding.sampling import Sampling
from pcformer.decoding.scoring import Continuation
from pcformer.decoding.session import TextSession
from pcformer.errors import UserError, did_you_mean, in_one_line, missing_extra, require
from pcformer.fingerprint import digest_of
from pcformer.memory.document import DocumentMemory
from pcformer.memory.overlap import overlap_warning
from pcformer.memory.report import ALREADY_READ
from pcformer.memory.session import MemorySession
from pcformer.report.table import Table, as_cell
from pcformer.tasks.language import LanguageTask, TextMemory

try:
    import lm_eval
    from lm_eval.api.instance import Instance
    from lm_eval.api.model import LM
    from lm_eval.defaults import DEFAULT_OTHER_SEED, DEFAULT_RANDOM_SEED
    from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
    from lm_eval.tasks import TaskManager
    from lm_eval.utils import handle_non_serializable
except ImportError as error:
    raise UserError(missing_extra("lm_eval", "lm-evaluation-harness", error)) from None

BATCH_TOKENS = 2048
RESAMPLES = 1000
"""Bootstrap resamples, enough for a standard error within 2%. The harness's 100,000 can take longer than the model."""
_TRANSFORMERS_DEFAULTS: dict[str, Any] = {"temperature": 1.0, "top_k": 50, "top_p": 1.0}
_UNDERSTOOD = {"until", "max_gen_toks", "do_sample", "temperature", "top_k", "top_p", "num_beams", *PROCESSED}


class HarnessLM(LM):
    """Texts are split into tokens and windows as by the harness's own `hf` model, so that scores can be compared.

    Each request gets a copy of `memory`, so that none learns from another. `memory=True` is an empty one.
    """

    def __init__(self, task: LanguageTask, memory: TextMemory | bool = False, batch_tokens: int = BATCH_TOKENS):
        super().__init__()
        require(isinstance(task, LanguageTask), "The harness needs a language model, as `pcformer.load` returns it.")
        require(batch_tokens >= 1, f"batch_tokens must be at least 1, not {batch_tokens}.")
        self.task, self.codec, self.context = task, task.codec, task.config.model.context
        self.decoder, self.vocabulary, self._device = task.model.eval().decoder, task.model.vocabulary, task.device
        opened = task.open_memory() if memory is True else memory
        self.memory, self.batch_tokens = opened if isinstance(opened, DocumentMemory) else None, batch_tokens
        self._requests = self._already_read = 0
        if task.config.model.carry > 1:
            warn("model.carry has no effect, since in the harness each window starts afresh.")

    def loglikelihood(self, requests: list[Instance]) -> list[tuple[float, bool]]:
        """The log-probability of each continuation after its prompt, and whether greedy decoding would write it."""
        asked = [self._encode(*request.args) for request in requests]
        self._warn_of_cut([len(one.inputs) for one in asked], self.context)
        if self.memory is None:
            return list(scoring.likelihoods(self.decoder, self.vocabulary, asked, self.batch_tokens))
        return [session.likelihood(one) for session, one in zip(self._sessions(asked), asked, strict=True)]

    def loglikelihood_rolling(self, requests: list[Instance]) -> list[float]:
        """The log-probability of each whole text, scored in consecutive windows."""
        texts = [self._encode("", *request.args) for request in requests]
        if self.memory is None:
            scores = scoring.likelihoods(self.decoder, self.vocabulary, texts, self.batch_tokens)
            return [score.log_probability for score in scores]
        return [session.log_probability(text) for session, text in zip(self._sessions(texts), texts, strict=True)]

    def generate_until(self, requests: list[Instance]) -> list[str]:
        """What follows each request's prompt, up to the first of its `until` texts."""
        alike: dict[str, list[int]] = {}
        for number, request in enumerate(requests):
            alike.setdefault(repr(request.args[1]), []).append(number)
        texts: dict[int, str] = {}
        for numbers in alike.values():
            prompts = [self._prompt_ids(requests[number].args[0]) for number in numbers]
            options = normalize_gen_kwargs(requests[numbers[0]].args[1])
            texts |= {numbers[row]: text for row, text in self._generate(prompts, options)}
        return [texts[number] for number in range(len(requests))]

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        """Without `add_generation_prompt`, the text ends within the last message, for the model to continue it."""
        text = self.codec.render_chat(chat_history, add_generation_prompt)
        if add_generation_prompt:
            return text
        last = chat_history[-1]["content"]
        start = text.rfind(last.strip())
        require(start >= 0, "The model's chat template does not keep the start of the answer that this task gives.")
        kept = last.lstrip() if text.startswith(last.lstrip(), start) else last.strip()  # Some templates trim.
        return text[:start] + kept

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        """The harness records this beside its results."""
        require(not isinstance(chat_template, str), "Only the model's default chat template is used; pass True.")
        template = self.codec.special.chat_template if chat_template else None
        return template.get("default") if isinstance(template, dict) else template

    @property
    def tokenizer_name(self) -> str:
        """The harness caches prompts in the chat template under this name."""
        return digest_of([self.codec.digest, self.codec.special.chat_template])[:16]

    def get_model_info(self) -> dict[str, Any]:
        """The harness records this beside its results."""
        info: dict[str, Any] = {"context": self.context, "memory": self.memory is not None}
        if read := self._already_read:
            info |= {"already_read": read, "warning": overlap_warning(read, self._requests, "requests")}
        return info

    def _prompt_ids(self, text: str) -> list[int]:
        """A prompt may be in the chat template, so a model that has one reads the special tokens that it spells out."""
        codec = self.codec
        if not (codec.special.chat_template and codec.special_pattern.search(text)):
            return codec.prompt_ids(text)
        [ids] = codec.encode_template([text])
        return [codec.boundary_id, *ids] if codec.starts_with_boundary and ids[0] != codec.boundary_id else ids

    def _encode(self, prompt: str, continuation: str) -> Continuation:
        """Encode both as one text, since a space at the end of the prompt belongs to the next word's token."""
        stem, text = prompt.rstrip(), prompt + continuation
        start = self._prompt_ids(stem)
        ids = self._prompt_ids(text)[len(start) :] if stem else self.codec.encode(text)
        # The prompt's last token may have swallowed the whole continuation, which must not make that free.
        return Continuation(tuple(start), tuple(ids or self.codec.encode_continuation(text[len(stem) :])))

    def _generate(self, prompts: list[list[int]], options: Any) -> Iterator[tuple[int, str]]:
        require(options.get("num_beams", 1) == 1, "This task generates by beam search, which `HarnessLM` cannot do.")
        if ignored := sorted(options.keys() - _UNDERSTOOD):
            warn(f"the task's generation_kwargs {', '.join(ignored)} have no effect here.")
        max_tokens, until = options["max_gen_toks"], list(filter(None, options["until"]))
        room = max(self.context - max_tokens, self.context // 2)
        self._warn_of_cut([len(prompt) for prompt in prompts], room)
        with progress("Generating", len(prompts)) as advance:
            for session, rows in self._batches(prompts, room):
                batch, sampling = [prompts[row][-room:] for row in rows], self._sampling(options)
                written = session.complete(batch, max_tokens, sampling, until=until, overrides=options)
                for row, ids in zip(rows, written, strict=True):
                    yield row, postprocess_generated_text(self.codec.decode(ids), until, None)
                advance(len(rows))

    def _batches(self, prompts: list[list[int]], room: int) -> Iterator[tuple[TextSession, list[int]]]:
        """The indices of prompts that are decoded together, and their session."""
        if self.memory is None:
            lengths = np.array([min(len(prompt), room) for prompt in prompts])
            return ((self.task.session(), rows.tolist()) for rows in sorted_batches(lengths, self.batch_tokens))
        sessions = self._sessions([Continuation(tuple(prompt), ()) for prompt in prompts])
        return ((session, [row]) for row, session in enumerate(sessions))

    def _sampling(self, options: Any) -> Sampling:
        """The seed comes from torch's generator, which the harness seeds, so that repeats of a request differ."""
        given = _TRANSFORMERS_DEFAULTS | self.codec.special.generation | options
        temperature = float(given["temperature"]) if options["do_sample"] else 0.0
        return Sampling(temperature, given["top_k"] or None, given["top_p"] or 1.0, int(torch.randint(2**31, ())))

    def _sessions(self, requests: Sequence[Continuation]) -> Iterator[MemorySession]:
        """A session for each request, with its own copy of the memory, which has read the prompt."""
        assert self.memory is not None
        overlap, forgetful = self.memory.overlap(), 0
        read = sum(overlap.count(request.prompt[1:] + request.ids) > 0 for request in requests)
        self._already_read, self._requests = self._already_read + read, self._requests + len(requests)
        if read:
            warn(overlap_warning(read, len(requests), "requests"))
        with progress("Reading with a memory", len(requests)) as advance:
            for request in requests:
                memory = deepcopy(self.memory)
                session = memory.session(self.task)
                session.remember(request.prompt, stride=self.context)
                yield session
                forgetful += memory.forgotten > 0
                advance(1)
        if forgetful:
            warn(f"the memory was full in {forgetful:,} requests, and forgot tokens; --memory_size holds more.")

    def _warn_of_cut(self, lengths: list[int], room: int) -> None:
        if cut := sum(length > room for length in lengths):
            seen = "the model reads only their ends" if self.memory is None else "only the memory reads their starts"
            warn(
                f"{cut:,} of {len(lengths):,} requests have over {room:,} tokens, up to {max(lengths):,}, and {seen}; "
                f"use fewer shots, or raise --model.context from {self.context}."
            )


def benchmark(
    model: HarnessLM,
    tasks: Sequence[str | Path],
    num_fewshot: int | None = None,
    limit: int | None = None,
    include_path: str | Path | None = None,
    apply_chat_template: bool = False,
    system_instruction: str | None = None,
) -> dict[str, Any]:
    """The harness's results, as JSON. `limit` takes each task's first examples.

    A task is a YAML file, or the name of one of the harness's own or of one in the folder `include_path`.
    With `apply_chat_template`, each question is a user's message, and each shot an earlier exchange.
    """
    require(limit is None or limit >= 1, f"limit must be at least 1, not {limit}.")
    require(num_fewshot is None or num_fewshot >= 0, f"num_fewshot must be at least 0, not {num_fewshot}.")
    names = [str(expand_home(task)) for task in dict.fromkeys([tasks] if isinstance(tasks, str) else tasks) if task]
    require(names, "Name at least one task, such as lambada_openai, or a task's YAML file.")
    if apply_chat_template:  # Refuses a model without a template before the tasks load.
        model.apply_chat_template([{"role": "user", "content": ""}])
    chat = {"apply_chat_template": apply_chat_template, "system_instruction": system_instruction}
    # The seeds of the harness's own command, so that the same shots and orders of choices are drawn.
    random.seed(DEFAULT_RANDOM_SEED)
    np.random.seed(DEFAULT_OTHER_SEED)
    torch.manual_seed(DEFAULT_OTHER_SEED)
    with redirect_stdout(sys.stderr):  # The harness prints its progress.
        loaded = _load_tasks(names, None if include_path is None else expand_home(include_path))
        for name, task in loaded["tasks"].items():
            _prepare(name, task, num_fewshot)
        options = {"limit": limit, "bootstrap_iters": RESAMPLES, "fewshot_as_multiturn": apply_chat_template}
        results = lm_eval.evaluate(model, loaded, log_samples=False, **options, **chat)
    results |= {"config": model.get_model_info() | {"limit": limit} | chat, "lm_eval_version": lm_eval.__version__}
    return json.loads(json.dumps(results, default=handle_non_serializable))


def _load_tasks(names: list[str], folder: Path | None) -> Any:
    require(folder is None or folder.is_dir(), f"include_path {folder} is no folder.")
    by_name = [name for name in names if not Path(name).is_file()]
    for name in by_name:
        require(Path(name).suffix.lower() not in (".yaml", ".yml"), f"There is no task file {name}.")
    # Listing the harness's own tasks reads 14,000 files.
    manager = TaskManager(include_path=folder, include_defaults=bool(by_name))
    for name in by_name:
        if name not in manager.all_tasks:
            hint = did_you_mean(name, manager.all_tasks) or " `lm-eval ls tasks` lists them."
            raise UserError(f"The harness has no task {name}.{hint}")
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # Or it reports to a server even when it opens a local file.
    try:
        return manager.load(names)
    except Exception as error:  # Tasks run templates and code of their own, which fail in any way.
        raise UserError(
            f"Cannot load {', '.join(names)} ({type(error).__name__}: {in_one_line(error):.400}).\n"
            "Check the task's file, and that its data is on the hub, in $HF_HOME or in local files. "
            "A group of your own goes by name, with --include_path."
        ) from error


def _prepare(name: str, task: Any, num_fewshot: int | None) -> None:
    """Refuse a task that cannot be run, and choose its shots."""
    require(not getattr(task, "MULTIMODAL", False), f"{name} needs images or sound; choose a task of text alone.")
    require(
        not getattr(task, "UNSAFE_CODE", False),
        f"{name} runs code that the model writes. To allow that, pass a HarnessLM to lm_eval.simple_evaluate.",
    )
    own = task.get_config("num_fewshot")
    if own == 0 and num_fewshot:
        warn(f"{name} is defined without shots, so num_fewshot has no effect on it.")
    shots = (own or 0) if num_fewshot is None or own == 0 else num_fewshot
    if shots and hasattr(task, "sampler"):
        # No question is its own example.
        solved = len(task.sampler.df) - (task.fewshot_cfg.split == task.config.test_split)
        require(shots <= solved, f"{name} has only {solved:,} examples to show; lower num_fewshot from {shots}.")
    task.set_config("num_fewshot", shots)
    task.set_fewshot_seed(DEFAULT_OTHER_SEED)


def results_table(results: dict[str, Any]) -> Table:
    rows = []
    for task, scores in results["results"].items():
        examples = results["n-samples"].get(task, {}).get("effective")
        for key, value in scores.items():
            metric, is_metric, answers = key.partition(",")
            if is_metric and not metric.endswith("_stderr"):
                error = scores.get(f"{metric}_stderr,{answers}")
                name = metric if answers == "none" else f"{metric} ({answers})"
                shots = results["n-shot"].get(task)
                rows.append([task, shots, examples, name, as_cell(value), None if error == "N/A" else error])
    title = f"Scores {ALREADY_READ}" if "already_read" in results.get("config", {}) else ""
    return Table(["task", "shots", "examples", "metric", "value", "standard error"], rows, title)
