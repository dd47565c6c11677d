"""Settings under `data`."""

from dataclasses import dataclass, field
from typing import Literal

from pcformer.config import checks
from pcformer.errors import UserError, require

BYTES = "bytes"
"""The value of `data.tokenizer` that is no path."""


@dataclass(kw_only=True)
class FramesConfig:
    """Sequences of vectors, for `task: frames`."""

    observed: list[str] | str | None = None
    """Streams of an .npz file that the model reads but does not predict, such as actions. Separate names by commas."""
    ignored: list[str] | str | None = None
    """Arrays of an .npz file that are not read at all."""
    loss: Literal["squared", "gaussian"] = "squared"
    """The next frame's squared error, or its negative log-likelihood under a predicted mean and variance."""
    mel_bands: int = 40
    """The width of the log-mel frames that WAV files become."""
    window_ms: float = 25.0
    """The milliseconds of sound in one log-mel frame."""
    hop_ms: float = 10.0
    """The milliseconds from one log-mel frame to the next."""

    def __post_init__(self) -> None:
        checks.at_least(1, self, "data.frames.", "mel_bands", "window_ms", "hop_ms")
        require(self.mel_bands <= 1024, f"data.frames.mel_bands must be at most 1024, not {self.mel_bands}.")
        both = [name for name in self.observed_names if name in self.ignored_names]
        require(not both, f"data.frames.observed and data.frames.ignored both name {', '.join(both)}; choose one.")

    @property
    def observed_names(self) -> list[str]:
        return _names(self.observed)

    @property
    def ignored_names(self) -> list[str]:
        return _names(self.ignored)


def _names(setting: list[str] | str | None) -> list[str]:
    names = setting.split(",") if isinstance(setting, str) else setting or []
    return [name.strip() for name in names if name.strip()]


@dataclass(kw_only=True)
class DataConfig:
    """Where the data comes from, and how it becomes tokens."""

    train: str | None = None
    """Training data: a file, a folder or a glob; for parallel text, a prefix. With neither this nor `data.hub`,
    a language model trains on the source of Python's standard library."""
    valid: str | None = None
    """Validation data. Without it, the hub set's own split is used, or `data.holdout` of the training data."""
    test: str | None = None
    """Test data. Nothing is ever trained or chosen on it."""
    hub: str | None = None
    """A Hugging Face data set such as Salesforce/wikitext, or a local folder in the hub's layout. It supplies
    each split that has no path of its own. Giving `data.train` switches off a recipe's hub set."""
    subset: str | None = None
    """The hub set's configuration, such as wikitext-103-raw-v1."""
    revision: str | None = None
    """The hub set's commit, branch or tag."""
    text_column: str | None = None
    """The column or JSON key that holds the text. By default `text`, `sentence`, or the only column."""
    pair_column: str | None = None
    """The column of a classifier's second text. The usual names, such as `premise` and `hypothesis`, are found
    without it, unless `data.text_column` is set."""
    rows: Literal["auto", "documents", "lines"] = "auto"
    """What a table's rows are to a language model: documents, which end in the boundary token, or the lines of one
    text. By default they are documents, unless they look like WikiText's lines."""
    prompt_column: str | None = None
    """For a language model, the column of the user's messages, such as `question`. The usual forms of conversations
    and instructions are found without it."""
    completion_column: str | None = None
    """The column of the replies to `data.prompt_column`, such as `answer`."""
    messages_column: str | None = None
    """The column of whole conversations as lists of messages, if it is not `messages` or `conversations`."""
    loss_on: Literal["replies", "turns", "all"] = "replies"
    """Which tokens of a conversation the loss counts: the replies with their end tokens; as in TRL, also the line
    break with which a template closes such a turn; or all."""
    label_column: str = "label"
    """The column or JSON key that holds the class."""
    exact_labels: bool = False
    """Keep apart labels that differ only as `Good` and `good` or `1` and `1.0` do."""
    minus_one_is_class: bool = False
    """Read the label -1 as a class. By default it marks an unlabelled row, unless the only other label is 1."""
    source: str = "en"
    """The language to translate from: a file extension or a column name."""
    target: str = "de"
    """The language to translate into."""
    prefix: str = ""
    """An instruction that the encoder reads before each source. {source} and {target} become the languages' English
    names. T5 brings its own."""
    max_length_ratio: float = 3.0
    """Drop training pairs in which one side is more than this many times as long as the other."""
    encoding: str = "utf-8"
    """The encoding of every local text file of this command. Later input to the trained model is UTF-8 again."""
    holdout: float = 0.05
    """The share of the training data held out for validation when there is no validation data."""
    seed: int = 0
    """Fixes the held-out split and the tokenizer, so that runs with different `seed` share both."""
    tokenizer: str | None = None
    """Instead of training a tokenizer: a sentencepiece `.model` file, a `tokenizer.json`, a run folder, or `bytes` for
    one token per byte of UTF-8."""
    vocab_size: int = 2048
    """The size of the vocabulary to train. A small corpus may yield fewer pieces."""
    cache: str | None = None
    """The folder for downloads and tokens. By default $PCFORMER_CACHE, or ~/.cache/pcformer."""
    reading_version: Literal[1, 2, 3] = 3
    """Lets an older run read its files as it did then. Up to 2, the test files and backups in a training folder are
    trained on, and a file that can be read as running text is never read as conversations. With 1, rows are lines,
    labels that are the same number are one class, and neither pairs of texts nor newer kinds of file in a folder are
    looked for."""
    frames: FramesConfig = field(default_factory=FramesConfig)

    def __post_init__(self) -> None:
        checks.at_least(1, self, "data.", "max_length_ratio")
        checks.at_least(0, self, "data.", "seed")
        checks.positive(self, "data.", "holdout", "vocab_size")
        checks.share_below_one(self, "data.", "holdout")
        require(self.source != self.target, f"data.source and data.target are both {self.source}; they must differ.")
        columns = [name.casefold() for name in (self.text_column, self.pair_column) if name]
        require(len(set(columns)) == len(columns), "data.text_column and data.pair_column name the same column.")
        require(
            not self.prompt_column or self.prompt_column.casefold() != (self.completion_column or "").casefold(),
            "data.prompt_column and data.completion_column name the same column.",
        )
        require(
            not (self.messages_column and (self.prompt_column or self.completion_column)),
            "Set either data.messages_column, or data.prompt_column and data.completion_column.",
        )
        try:
            "text".encode(self.encoding)
        except LookupError:
            raise UserError(f"data.encoding {self.encoding} is unknown; try utf-8, utf-16 or cp1252.") from None
