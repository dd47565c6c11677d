"""Peers that are not written in torch: CTranslate2, and llama.cpp if `llama-bench` is on the PATH."""

import json
import subprocess
from collections.abc import Sequence
from pathlib import Path
from tempfile import mkdtemp

import torch

from benchmarks.speed.harness import Turns


def ctranslate2_generation(
    name: str, precision: str, prompt: Sequence[int], new_tokens: int, scratch: Path, turns: Turns
) -> None:
    import ctranslate2
    import transformers

    transformers.logging.disable_progress_bar()
    folder = ctranslate2.converters.TransformersConverter(name).convert(mkdtemp(dir=scratch), force=True)
    generator = ctranslate2.Generator(folder, compute_type=precision, intra_threads=torch.get_num_threads())
    tokens = transformers.AutoTokenizer.from_pretrained(name).convert_ids_to_tokens(list(prompt))
    lengths = {"min_length": new_tokens, "max_length": new_tokens}
    for _ in turns:
        (result,) = generator.generate_batch([tokens], include_prompt_in_result=False, **lengths)
        assert len(result.sequences[0]) == new_tokens


def llama_cpp_generation(
    name: str, precision: str, prompt: Sequence[int], new_tokens: int, scratch: Path, turns: Turns
) -> None:
    """By its own benchmark, which leaves out loading and, in its favour, the choice of each token."""
    path = Path(mkdtemp(dir=scratch), "model.gguf")
    write_gguf(name, path, precision)
    lengths = ["-p", "0", "-n", "0", "-pg", f"{len(prompt)},{new_tokens}"]
    command = ["llama-bench", "-m", path, *lengths, "-t", str(torch.get_num_threads()), "-r", "1", "-o", "json"]
    for _ in turns:
        (result,) = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
        turns.own_seconds = result["avg_ns"] / 1e9


def write_gguf(name: str, path: Path, precision: str) -> None:
    """A GPT-2 in llama.cpp's format. Its int8 is Q8_0."""
    import gguf
    import transformers

    transformers.logging.disable_progress_bar()
    model, writer = transformers.GPT2Model.from_pretrained(name), gguf.GGUFWriter(path, "gpt2")
    config, vocabulary = (
        model.config,
        json.loads(transformers.AutoTokenizer.from_pretrained(name).backend_tokenizer.to_str())["model"],
    )
    writer.add_block_count(config.n_layer)
    writer.add_context_length(config.n_positions)
    writer.add_embedding_length(config.n_embd)
    writer.add_feed_forward_length(4 * config.n_embd)
    writer.add_head_count(config.n_head)
    writer.add_layer_norm_eps(config.layer_norm_epsilon)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_eos_token_id(config.eos_token_id)
    writer.add_token_list(sorted(vocabulary["vocab"], key=vocabulary["vocab"].get))
    writer.add_token_merges([" ".join(pair) for pair in vocabulary["merges"]])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GPT2, config.n_layer)
    for theirs, tensor in model.state_dict().items():
        values = (tensor.T if theirs.startswith("h.") and tensor.ndim == 2 else tensor).contiguous().numpy()
        rounded = precision == "int8" and values.ndim == 2 and not theirs.startswith("wpe")
        kind = gguf.GGMLQuantizationType.Q8_0 if rounded else gguf.GGMLQuantizationType.F32
        writer.add_tensor(
            names.get_name(f"transformer.{theirs}", (".weight", ".bias")), gguf.quantize(values, kind), raw_dtype=kind
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
