"""Language modelling."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, ClassVar, Protocol, get_args

import numpy as np
import torch

from pcformer.config import expand_home
from pcformer.console import say, warn
from pcformer.data.language import LanguageData, RunningTextData
from pcformer.data.module import Split
from pcformer.data.readers.sources import reading_config
from pcformer.data.readers.text import is_text_table, read_text
from pcformer.data.subwords import is_lossless
from pcformer.data.tokenizer import Tokenizer, load_tokenizer
from pcformer.data.tokens import document_ids
from pcformer.decoding.chat import Conversation
from pcformer.decoding.packed_weights import PackedWeights
from pcformer.decoding.rollout import PROMPT_TOKENS, roll_out
from pcformer.decoding.sampling import Sampling
from pcformer.decoding.session import TextSession
from pcformer.decoding.text import TextStream
from pcformer.errors import UserError, require
from pcformer.model.decoder import LayerClass
from pcformer.report.surprise import MAX_CHARACTERS, Surprise, SurpriseReport, TextSurprise
from pcformer.tasks.measurement import Measurement, layer_errors
from pcformer.tasks.model import TokenModel
from pcformer.tasks.settings import TEXT_SETTINGS, Unused
from pcformer.tasks.task import Metric, Metrics, Task

ROLLOUT_ROWS = 32
CONVERSATION_SETTINGS = "data.prompt_column", "data.completion_column", "data.messages_column", "data.loss_on"
_SAMPLED_TOKENS = 96
_MOST_BYTES_PER_WORD = 25


class TextMemory(Protocol):
    """What a language task needs of a memory of errors. `pcformer.memory` implements it."""

    def session(self, task: "LanguageTask", chat: bool = False) -> TextSession: ...

    def evaluate(self, task: "LanguageTask", documents: Iterable[np.ndarray], tokens: int, stride: int) -> Metrics: ...

    def corrections(self, task: "LanguageTask", ids: list[int]) -> Any: ...

    def save(self, file: str | Path | None = None) -> None: ...

    def __len__(self) -> int: ...


def _holds_conversations(data: RunningTextData, split: Split) -> bool:
    """A task may be given the data of `WikiText103DataModule`, which is always running text."""
    return isinstance(data, LanguageData) and data.holds_conversations(split)


class LanguageTask(Task[Tokenizer, LanguageData, TokenModel]):
    data_class = LanguageData
    purpose = "language modelling"
    judged_by: ClassVar = {
        "loss": Metric("loss (nats per token)"),
        "bits_per_byte": Metric("bits per byte", during_training=False),
    }
    reads = (
        *(*TEXT_SETTINGS, *CONVERSATION_SETTINGS, "data.text_column", "data.rows"),
        *("model.carry", "model.tie_embeddings", "curriculum."),
    )
    evaluate_options = ("stride",)
    memory_class: ClassVar[str] = "pcformer.memory.document:DocumentMemory"
    """The `TextMemory` that `open_memory` builds. It is named and not imported, since it is built on this task."""

    @staticmethod
    def load_codec(folder: Path) -> Tokenizer:
        return load_tokenizer(folder)

    def build_model(self, layer: LayerClass) -> TokenModel:
        return TokenModel(self.config, self.codec.vocab_size, layer)

    def unused_settings(self, data: LanguageData | None = None) -> Unused:
        yield from super().unused_settings(data)
        if not isinstance(data, LanguageData):
            return
        if data.holds_conversations("train"):
            is_rendered = any(file.markup for file in data.corpus.conversation_files("train"))
            yield ("data.rows", *(() if is_rendered else ("data.text_column",))), "the data holds conversations"
            return
        yield CONVERSATION_SETTINGS, "the data is running text and holds no conversations"
        if self.config.data.text_column or self.config.data.rows != "auto":
            files = ((path, split) for split in filter(data.has, get_args(Split)) for path in data.corpus.files(split))
            if not any(is_text_table(path, reading_config(self.config.data, split)) for path, split in files):
                yield ("data.text_column", "data.rows"), "the data is plain text and no table"

    def open_memory(
        self, file: str | Path | None = None, size: int | None = None, per_document: bool = False
    ) -> TextMemory:
        """A memory of at most `size` tokens, from `file` if that exists, for any method's `memory` argument.

        It keeps what it reads from call to call, unless `per_document`. Its `save` writes the file.
        """
        return resolve_name(self.memory_class)(self, file, size, per_document)

    def evaluate(
        self,
        data: str | Path | None = None,
        split: Split = "valid",
        stride: int | None = None,
        memory: TextMemory | bool = False,
    ) -> Metrics:
        """Score each token once, in windows `stride` tokens apart. By default the windows do not overlap.

        Of conversations, the tokens that `data.loss_on` names are scored.
        With a memory, each document has windows of its own. `memory=True` is one that starts afresh with each.
        """
        module, split = self.open_data(data, split)
        opened = self._opened(memory)
        require(
            opened is None or not module.holds_conversations(split),
            "A memory is measured on running text, and this data holds conversations; leave it out.",
        )
        if self.config.model.carry > 1 and (stride is not None or opened is not None):
            warn("model.carry has no effect, since with a stride or a memory each window starts afresh.")
        if opened is not None:
            return self._evaluate_with(opened, module, split, self.config.model.context if stride is None else stride)
        metrics = self.metrics(module, split, self.measure(module.evaluation_batches(split, stride)))
        return metrics | ({"stride": stride} if stride else {})

    def final_metrics(self, data: LanguageData, split: Split, measurement: Measurement) -> Metrics:
        nats, targets = measurement.task_sums["loss"], measurement.targets
        if not _holds_conversations(data, split):
            return self._perplexities(data, split, nats, targets)
        # There is no score per byte or word, since end tokens have neither and the tokenizer decides what is cut.
        return {"perplexity": (nats / targets).exp().item(), "tokens": targets} | data.rows(split).counts

    def _evaluate_with(self, memory: TextMemory, data: LanguageData, split: Split, stride: int) -> Metrics:
        documents = (np.fromiter(document_ids(lines, self.codec), np.int64) for lines in data.corpus.documents(split))
        metrics = memory.evaluate(self, documents, len(data.corpus.tokens(split).ids), stride)
        nats = torch.tensor(metrics["loss"] * metrics["tokens"], dtype=torch.float64)
        return metrics | self._perplexities(data, split, nats, metrics["tokens"]) | {"stride": stride}

    def _perplexities(self, data: LanguageData, split: Split, nats: torch.Tensor, targets: int) -> Metrics:
        text = data.corpus.tokens(split)
        # A tokenizer that drops characters gets them for free, so scores per word or byte would be too good.
        lossless = is_lossless(self.codec)
        if lossless and text.bytes > _MOST_BYTES_PER_WORD * text.words:
            warn("this text has few spaces, so word_perplexity counts whole phrases as words; go by bits_per_byte.")
        return {
            "perplexity": (nats / targets).exp().item(),
            "word_perplexity": (nats / text.words).exp().item() if lossless else None,
            "bits_per_byte": nats.item() / text.bytes / float(np.log(2)) if lossless else None,
            "tokens": targets,
            "words": text.words,
            "stride": self.config.model.context,
        }

    def samples(self, data: LanguageData) -> list[dict[str, str]]:
        if _holds_conversations(data, "valid"):
            asked, prompt_ids = data.rows("valid").first_prompt()
            pieces = self._write(TextStream(self.codec, prompt_ids), _SAMPLED_TOKENS, Sampling(temperature=0))
            return [{"prompt": asked, "reply": "".join(pieces)}]
        ids = data.corpus.tokens("valid").ids
        text = self.codec.whole_characters(ids[len(ids) // 2 :][:32].tolist())
        # Cut to whole words. A script without spaces keeps all.
        prompt = re.sub(r"\A\S*\s+(?=\S)|(?<=\S)\s+\S*\Z", "", text)
        pieces = self._write(
            TextStream.healing(self.codec, prompt), _SAMPLED_TOKENS, Sampling(temperature=0.8, top_k=40)
        )
        return [{"prompt": prompt, "continuation": "".join(pieces)}]

    def generate(
        self,
        prompt: str = "",
        max_tokens: int = 200,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int = 0,
        memory: TextMemory | bool = False,
    ) -> str:
        """The text that follows the prompt. Temperature 0 is greedy. A memory reads the prompt first."""
        return "".join(self.generate_stream(prompt, max_tokens, Sampling(temperature, top_k, top_p, seed), memory))

    def generate_stream(
        self,
        prompt: str = "",
        max_tokens: int = 200,
        sampling: Sampling | None = None,
        memory: TextMemory | bool = False,
    ) -> Iterator[str]:
        """What `generate` returns, piece by piece as it is written. No piece holds part of a character."""
        require(max_tokens >= 0, f"max_tokens must be at least 0, not {max_tokens}.")
        text, context = TextStream.healing(self.codec, prompt), self.config.model.context
        size, cure = len(text.prompt_ids), f"shorten it, or raise --model.context from {context}"
        if (opened := self._opened(memory)) is not None:
            if size + max_tokens - 1 > context:
                say(f"The text may outgrow the window of {context:,} tokens. The memory keeps the prompt.")
        elif size > context:
            warn(f"the prompt has {size:,} tokens, and the model reads only the last {context:,}; {cure}.")
        elif size > context // 2 and size + max_tokens - 1 > context:
            warn(f"the prompt's start leaves the window after {context - size + 1:,} new tokens; {cure}.")
        pieces = self._write(text, max_tokens, sampling or Sampling(), opened)
        return PackedWeights(self.model).during(pieces, max_tokens)

    def _write(
        self, text: TextStream, max_tokens: int, sampling: Sampling, memory: TextMemory | None = None
    ) -> Iterator[str]:
        session = self.session(memory)
        session.remember(text.prompt_ids)
        for tokens in session.generate([text.prompt_ids], max_tokens, sampling, constrain=text.constrain):
            yield text.add(tokens[0])

    def session(self, memory: TextMemory | None = None, chat: bool = False) -> TextSession:
        """A new generation session, with an empty KV cache."""
        model = self.model.eval()
        return (
            TextSession(model.decoder, model.vocabulary, self.codec) if memory is None else memory.session(self, chat)
        )

    def chat(
        self,
        system: str | None = None,
        max_tokens: int = 256,
        temperature: float = 0.7,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int = 0,
        memory: TextMemory | bool = False,
    ) -> Conversation:
        """A conversation in the model's chat template: `ask(text)` gives a reply, and `stream(text)` its pieces."""
        opened, sampling = self._opened(memory), Sampling(temperature, top_k, top_p, seed)
        session, weights = self.session(opened, chat=True), PackedWeights(self.model)
        return Conversation(session, weights, self.codec, sampling, max_tokens, system, remembers=opened is not None)

    def corrections(self, text: str, memory: TextMemory | bool = True) -> Any:
        """Read a text with a memory: each token's surprisal with and without it, and where it was learnt."""
        if (opened := self._opened(memory)) is None:
            raise UserError("Corrections need a memory; `surprise` reads a text without one.")
        return opened.corrections(self, self._ids_to_show(text))

    def _opened(self, memory: TextMemory | bool | None) -> TextMemory | None:
        if memory is None or isinstance(memory, bool):
            return self.open_memory(per_document=True) if memory else None
        return memory

    def _ids_to_show(self, text: str) -> list[int]:
        require(text, "The text is empty.")
        require(len(text) <= MAX_CHARACTERS, f"The text has over {MAX_CHARACTERS:,} characters; give a part of it.")
        return self.codec.encode(text)

    def surprise(self, text: str) -> Surprise:
        """Each token's prediction error in each layer, and its surprisal in nats."""
        return Surprise.joined(list(self.surprise_parts(text)))

    @torch.inference_mode()
    def surprise_parts(self, text: str) -> Iterator[Surprise]:
        """What `surprise` returns, one batch of windows at a time."""
        ids, model = self._ids_to_show(text), self.model.eval()
        pieces = iter(self.codec.pieces(ids))
        # A token's error arises when it is read, so a further token makes the last one an input too.
        extended = np.array([self.codec.boundary_id, *ids, ids[-1]])
        # The windows overlap by at least the horizon, so that only the text's first tokens lack a prediction.
        context, horizon = self.config.model.context, self.config.model.predictive.horizon
        waiting: list[float] = []  # A token's surprisal is known one position before its error.
        for batch in self.open_data()[0].sliding_windows(extended, min(context // 2, context - horizon)):
            batch = batch.to(self.device)
            output, fresh = model.decode(batch), model.measured_positions(batch)
            errors = layer_errors(output)[:, fresh][:, 0 if waiting else 1 :]
            *surprisal, last = waiting + model.vocabulary.token_losses(output.hidden, batch.targets)[fresh].tolist()
            waiting = [last]
            yield Surprise(list(islice(pieces, len(surprisal))), errors.tolist(), surprisal)

    def surprise_report(
        self, path: Path | None, text: str | None, sequence: int | None, memory: TextMemory | None = None
    ) -> SurpriseReport:
        require(sequence is None, "--sequence applies to a frames run only.")
        if path is not None:
            lines = read_text(expand_home(path), self.config_for(path).data)
            characters = chain.from_iterable(f"{line}\n" for line in lines)
            text = "".join(islice(characters, MAX_CHARACTERS + 1))
        return TextSurprise(self.surprise_parts(text or "")) if memory is None else self.corrections(text or "", memory)

    def rollout(
        self,
        data: str | Path | None = None,
        split: Split = "valid",
        length: int = 1024,
        inject_every: Sequence[int | None] = (1, 64, 128, None),
        temperature: float = 1.0,
        seed: int = 0,
    ) -> list[dict[str, Any]]:
        """Free energy, prediction error and repetition by position, while the model reads its own samples."""
        require(length >= 1, f"A rollout needs at least 1 token, not {length}.")
        module, split = self.open_data(data, split)
        ids, size = module.corpus.tokens(split).ids, PROMPT_TOKENS + length
        require(
            len(ids) >= size,
            f"A rollout of {length} tokens needs {size} of text, but there are {len(ids)}; "
            "lower --rollout, or give more text with --data.",
        )
        starts = np.linspace(0, len(ids) - size, min(ROLLOUT_ROWS, len(ids) // size), dtype=np.int64)
        truth = torch.from_numpy(ids[starts[:, None] + np.arange(size)].astype(np.int64)).to(self.device)
        sampling, penalty = Sampling(temperature, seed=seed), self.config.objective.predictor_penalty
        return [row for every in inject_every for row in roll_out(self.session(), truth, every, sampling, penalty)]
