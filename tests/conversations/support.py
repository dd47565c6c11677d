"""Made-up conversations, and tiny chat models."""

import json
import random

import transformers

import pcformer
from pcformer.config import load_config
from pcformer.data.language import LanguageData
from tests.loading.checkpoints import VOCABULARY, save_checkpoint
from tests.support import TINY, made_up_text

START, END = "<|im_start|>", "<|im_end|>"
# Only the oracle, which is `transformers`, is told where the replies are.
MARKED_TEMPLATE = (
    "{% if messages[0].role != 'system' %}<|im_start|>system\nsees{{ '<|im_end|>\n' }}{% endif %}"
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' }}"
    "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<|im_end|>{% endgeneration %}"
    "{% else %}{{ m.content }}<|im_end|>{% endif %}{{ '\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
TEMPLATE = MARKED_TEMPLATE.replace("{% generation %}", "").replace("{% endgeneration %}", "")


def save_chat_model(folder):
    """Like a base model with a template, it does not know that <|im_end|> ends a reply."""
    save_checkpoint(folder, "llama", vocab_size=VOCABULARY + 2, max_position_embeddings=256)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, chat_template=TEMPLATE)
    tokenizer.add_tokens([START, END], special_tokens=True)
    tokenizer.save_pretrained(folder)
    return folder


def turns(*texts, system=None):
    messages = [{"role": ("user", "assistant")[place % 2], "content": text} for place, text in enumerate(texts)]
    return [{"role": "system", "content": system}, *messages] if system else messages


def made_up_chats(count, most_exchanges=3, seed=0):
    """No two start alike."""
    rng, lines = random.Random(seed), made_up_text(50, seed).splitlines()
    return [
        turns(
            f"{seed} {number}: {rng.choice(lines)}",
            *rng.choices(lines, k=2 * rng.randint(1, most_exchanges) - 1),
            system=rng.choice([None, "paints"]),
        )
        for number in range(count)
    ]


def write_jsonl(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records), encoding="utf-8")
    return path


def write_chats(path, chats):
    return write_jsonl(path, ({"messages": messages} for messages in chats))


def config_for(train, overrides=None):
    """For a run from scratch, unless the overrides name a pretrained model."""
    pretrained = "model.pretrained" in (overrides or {})
    tiny = {key: value for key, value in TINY.items() if not (pretrained and key.startswith(("model.", "data.")))}
    sizes = {"model.context": 256, "train.batch_tokens": 512, "train.steps": 2}
    paths = {"data.train": str(train), "out": str(train.parent / "run")}
    return load_config(overrides=tiny | sizes | paths | (overrides or {}))


def rows_of(path, tokenizer, overrides=None):
    """Each row of the file: its ids, and for each whether it is a target."""
    config = pcformer.load_config(overrides={"data.test": str(path), "model.context": 256} | (overrides or {}))
    rows = LanguageData(config, tokenizer).rows("test")
    return [tuple(part.tolist() for part in rows[row]) for row in rows.kept]


def targets_of(row, tokenizer):
    """The row's targets as text, with their special tokens."""
    ids = [id_ for id_, is_target in zip(*row, strict=True) if is_target]
    return tokenizer.for_transformers().decode(ids)
