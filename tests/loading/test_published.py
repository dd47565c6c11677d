import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import pcformer
from pcformer.cli.main import main
from pcformer.console import printable
from pcformer.data.tokenizer import REPLACEMENT
from pcformer.decoding.sampling import Sampling
from pcformer.decoding.session import TextSession
from pcformer.errors import UserError
from pcformer.loading.families import FAMILIES
from pcformer.loading.families.llama import Llama
from pcformer.loading.origin import Origin
from pcformer.loading.pretrained import has_changed, open_source
from pcformer.model.decoder import count_parameters
from pcformer.runs.folder import RunFolder
from pcformer.tasks.translation import TranslationTask
from tests.loading.checkpoints import (
    CHAT,
    END,
    LLAMA3_ROPE,
    SHAPES,
    TURN_END,
    VOCABULARY,
    assert_same_logits,
    config_from,
    logits_of,
    save_chat_checkpoint,
    save_checkpoint,
    settings_from,
    some_ids,
    started,
)
from tests.support import KINDS, flags

SLIDING = {"use_sliding_window": True, "sliding_window": 4}
EVERY_PATH = {
    "model.predictive": {"entry": "attention", "precision": True, "working_memory": 2, "window": 2, "error_width": 8}
}


@pytest.mark.parametrize(
    ("family", "variant", "settings"),
    [
        *((family, {}, {"model.kind": kind}) for family in ("gpt2", "llama") for kind in KINDS),
        ("gpt2", {}, EVERY_PATH),
        ("llama", {}, {"model.predictive.memory": "recall"}),
        ("gpt2", {}, {"model.context": 16, "model.ffn_width": 120}),
        ("gpt2", {"n_inner": 31, "activation_function": "gelu", "layer_norm_epsilon": 0.1}, {}),
        ("gpt2", {"tie_word_embeddings": False, "vocab_size": VOCABULARY + 40}, {}),
        ("llama", {"tie_word_embeddings": True, "num_key_value_heads": 4, "rms_norm_eps": 0.1}, {}),
        ("llama", {"attention_bias": True, "mlp_bias": True}, {"model.kind": "plain"}),
        ("llama", {"rope_parameters": LLAMA3_ROPE | {"rope_theta": 500.0}}, {}),
        ("llama", {"head_dim": 4}, {}),
        ("qwen2", {"tie_word_embeddings": True}, {}),
        ("qwen2", SLIDING | {"max_window_layers": 2}, {}),
        ("qwen2", SLIDING | {"max_window_layers": 0, "sliding_window": 32}, {}),
        ("qwen3", {}, {"model.predictive.memory": "recall"}),
        ("gpt_neox", {}, {"model.predictive.memory": "recall"}),
        ("gpt_neox", {"use_parallel_residual": False, "hidden_act": "gelu_fast"}, {"model.kind": "plain"}),
    ],
)
def test_logits_start_as_those_of_transformers(tmp_path, family, variant, settings):
    theirs = save_checkpoint(tmp_path / "model", family, **variant)
    ours = started(tmp_path / "model", tmp_path, settings).model
    assert_same_logits(logits_of(ours, some_ids()), theirs(some_ids()).logits)


@pytest.mark.parametrize("form", ["shards", "bfloat16", "torch"])
def test_weights_load_in_each_form_that_they_are_published_in(llama, tmp_path, form):
    folder, theirs = shutil.copytree(llama, tmp_path / "model"), AutoModelForCausalLM.from_pretrained(llama)
    (folder / "model.safetensors").unlink()
    if form == "torch":
        torch.save(theirs.state_dict(), folder / "pytorch_model.bin")
    elif form == "shards":
        theirs.save_pretrained(folder, max_shard_size="30KB")
    else:
        theirs.bfloat16().save_pretrained(folder)
        theirs = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    assert_same_logits(logits_of(started(folder, tmp_path).model, some_ids()), theirs(some_ids()).logits)


def test_a_tied_output_layer_may_be_stored_again_as_qwen3s_is(tmp_path):
    theirs = save_checkpoint(tmp_path, "qwen3", tie_word_embeddings=True)
    weights = load_file(path := tmp_path / "model.safetensors")
    save_file(weights | {"lm_head.weight": weights["model.embed_tokens.weight"].clone()}, path)
    assert_same_logits(logits_of(pcformer.load(tmp_path, "cpu").model, some_ids()), theirs(some_ids()).logits)


def test_sliding_window_loss_equals_a_loop_over_transformers(gpt2, tmp_path):
    pcformer.fit(config_from(gpt2, tmp_path, {"model.context": 12}))
    theirs, tokenizer = AutoModelForCausalLM.from_pretrained(gpt2), AutoTokenizer.from_pretrained(gpt2)
    ids = torch.tensor(tokenizer.encode(END + (tmp_path / "valid.txt").read_text(encoding="utf-8")))
    losses = {}
    for start in range(0, len(ids) - 1, 5):
        window = ids[start : start + 13]
        log_probabilities = theirs(window[None, :-1]).logits[0].log_softmax(-1)
        for offset, target in enumerate(window[1:]):
            losses.setdefault(start + offset, -log_probabilities[offset, target].item())
    figures = pcformer.load(tmp_path / "run", "cpu").evaluate(stride=5)
    assert figures["tokens"] == len(losses)
    assert figures["loss"] == pytest.approx(sum(losses.values()) / len(losses), abs=1e-5)


def test_a_prompt_gets_the_start_token_only_if_the_tokenizer_adds_it(llama, tmp_path):
    plain = open_source(str(llama)).tokenizer
    assert plain.prompt_ids("the fox") == plain.encode("the fox")
    assert plain.prompt_ids("") == [plain.boundary_id]

    path = str(shutil.copytree(llama, tmp_path / "model") / "tokenizer.json")
    templated = Tokenizer.from_file(path)
    templated.post_processor = processors.TemplateProcessing(f"{END} $A", special_tokens=[(END, 0)])
    templated.save(path)
    assert open_source(str(tmp_path / "model")).tokenizer.prompt_ids("the fox") == [0, *plain.encode("the fox")]


@pytest.mark.parametrize(
    ("family", "change", "named"),
    [
        ("gpt2", {"model_type": "bert"}, "a bert model"),
        ("llama", {"model_type": "mistral"}, "a mistral model; pcformer loads gpt2, gpt_neox, llama, qwen2, qwen3"),
        ("llama", {"auto_map": {"AutoModelForCausalLM": "mine.Model"}}, "its own code"),
        ("llama", {"quantization_config": {"quant_method": "gptq"}}, "quantised"),
        (
            "llama",
            {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 5.0}},
            "rope_scaling linear",
        ),
        (
            "llama",
            {"rope_parameters": None, "rope_scaling": {"type": "dynamic", "factor": 2.0}},
            "rope_scaling dynamic",
        ),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor 0.5"),
        ("llama", {"rope_interleaved": True}, "rope_interleaved"),
        ("llama", {"model_type": "qwen2"} | SLIDING | {"max_window_layers": 1}, "sliding_window of 4"),
        ("llama", {"sliding_window": 4}, "sliding_window of 4"),
        ("llama", {"is_causal": False}, "is_causal False"),
        ("gpt2", {"is_causal": False}, "is_causal False"),
        ("llama", {"per_layer_config": {"1": {"rms_norm_eps": 0.1}}}, "per_layer_config"),
        ("llama", {"model_type": "qwen3", "attention_bias": True}, "attention_bias"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act gelu"),
        ("llama", {"attention_bias": True}, "mlp_bias"),
        ("llama", {"tie_word_embeddings": True}, "tie_word_embeddings"),
        ("gpt2", {"activation_function": "relu"}, "activation_function relu"),
        ("gpt2", {"scale_attn_weights": False}, "scale_attn_weights"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
        ("gpt2", {"vocab_size": 100}, "the model has only 100"),
        ("gpt2", {"n_embd": 48}, "Cannot read"),
    ],
)
def test_what_our_layer_would_get_wrong_is_refused_by_name(request, tmp_path, family, change, named):
    path = shutil.copytree(request.getfixturevalue(family), tmp_path / "model") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(UserError, match=named):
        started(path.parent, tmp_path)


def drop_a_weight(path):
    save_file({name: tensor for name, tensor in load_file(path).items() if "h.1.ln_2.bias" not in name}, path)


@pytest.mark.parametrize(
    ("file", "damage", "named"),
    [
        ("config.json", lambda path: path.unlink(), "neither a model's config.json"),
        ("config.json", lambda path: path.write_text("{"), "Cannot read"),
        ("tokenizer.json", lambda path: path.unlink(), "no tokenizer.json"),
        ("model.safetensors", lambda path: path.unlink(), "Cannot read"),
        ("model.safetensors", lambda path: path.write_bytes(path.read_bytes()[:999]), "Cannot read"),
        ("model.safetensors", drop_a_weight, "h.1.ln_2.bias"),
    ],
)
def test_an_incomplete_checkpoint_is_refused(gpt2, tmp_path, file, damage, named):
    damage(shutil.copytree(gpt2, tmp_path / "model") / file)
    with pytest.raises(UserError, match=named):
        started(tmp_path / "model", tmp_path)


def test_a_weight_that_the_configuration_has_no_place_for_is_refused(gpt2, tmp_path):
    path = shutil.copytree(gpt2, tmp_path / "model") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"n_layer": 1}))
    with pytest.raises(UserError, match=r"no place .* transformer\.h\.1"):
        pcformer.load(path.parent)


def test_a_weight_that_a_family_forgets_is_refused(llama, monkeypatch):
    links = Llama().links(None)
    monkeypatch.setattr(Llama, "links", lambda *_: links[:-2] + links[-1:])
    with pytest.raises(UserError, match=r"no place .* model\.norm\.weight"):
        pcformer.load(llama)


@pytest.mark.parametrize("family", SHAPES)
def test_a_published_model_opens_as_it_is_and_its_family_gives_it_back(tmp_path, family):
    theirs, ours = save_checkpoint(tmp_path, family), pcformer.load(tmp_path, "cpu")
    assert count_parameters(ours.model) == count_parameters(theirs)
    assert_same_logits(logits_of(ours.model, some_ids()), theirs(some_ids()).logits)
    prompt = torch.tensor([ours.codec.prompt_ids("the fox")])
    greedy = theirs.generate(prompt, max_new_tokens=6, do_sample=False, eos_token_id=None)[0, prompt.shape[1] :]
    assert TextSession(ours.model.decoder, ours.model.vocabulary).complete(prompt.tolist(), 6, Sampling(0)) == [
        greedy.tolist()
    ]

    settings = FAMILIES[family].their_settings(ours.config.model)
    config = AutoConfig.for_model(family, vocab_size=VOCABULARY, max_position_embeddings=32, **settings)
    FAMILIES[family].write_weights(ours.model.state_dict(), again := AutoModelForCausalLM.from_config(config).eval())
    assert torch.equal(again(some_ids()).logits, theirs(some_ids()).logits)


def test_commands_take_a_published_model_for_a_run(gpt2, tmp_path, capsys):
    pcformer.fit(config_from(gpt2, tmp_path, {"model.context": 12}))
    text = str(tmp_path / "valid.txt")

    def printed(command, model, *options):
        capsys.readouterr()
        main([command, str(model), "--model.context", "12", *options])
        return capsys.readouterr().out

    assert printed("generate", gpt2, "--max_tokens", "5") == printed("generate", tmp_path / "run", "--max_tokens", "5")
    for command, key, option in ("evaluate", "loss", "--data"), ("surprise", "surprisal", "--input"):
        published, run = (json.loads(printed(command, one, option, text, "--json")) for one in (gpt2, tmp_path / "run"))
        assert published[key] == pytest.approx(run[key], abs=1e-5)
    with pytest.raises(UserError, match="has learned 32 positions"):
        pcformer.load(gpt2, overrides={"model.context": 33})
    with pytest.raises(UserError, match="TranslationTask cannot open"):
        pcformer.load(gpt2, task=TranslationTask)


def test_a_context_beyond_the_published_one_is_named(llama, tmp_path, capsys):
    pcformer.load(llama, overrides={"model.context": 32})
    assert "was made for" not in capsys.readouterr().err
    pcformer.load(llama, overrides={"model.context": 33})
    started(llama, tmp_path, {"model.context": 33})
    assert capsys.readouterr().err.count("was made for 32 tokens") == 2


def test_a_setting_that_no_family_knows_is_caught_by_the_logits(llama, tmp_path, monkeypatch):
    path = shutil.copytree(llama, tmp_path / "model") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"is_causal": False}))
    monkeypatch.setattr("pcformer.loading.families.family._SUPPORTED_IN_ALL", {})
    with pytest.raises(UserError, match="does not reproduce"):
        pcformer.load(path.parent)


@pytest.mark.parametrize(
    ("file", "settings"),
    [
        ("generation_config.json", {"repetition_penalty": 0.2, "no_repeat_ngram_size": 2}),
        (
            "generation_config.json",
            {"suppress_tokens": list(range(1, 200)), "begin_suppress_tokens": [*range(200, 270)]},
        ),
        ("generation_config.json", {"sequence_bias": [[[77], 50.0]], "bad_words_ids": [[77, 77]]}),
        ("generation_config.json", {"eos_token_id": list(range(100, 280)), "min_new_tokens": 4}),
        ("config.json", {"repetition_penalty": 0.2}),
    ],
)
def test_greedy_text_follows_the_makers_generation_settings(llama, tmp_path, file, settings):
    folder = shutil.copytree(llama, tmp_path / "model")
    stored = json.loads((folder / file).read_text())
    (folder / "generation_config.json").unlink()
    (folder / file).write_text(json.dumps(stored | settings))
    theirs, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    ids = tokenizer("the fox", return_tensors="pt").input_ids
    written = theirs.generate(ids, max_new_tokens=8)[0, ids.shape[1] :].tolist()
    ours = pcformer.load(folder, "cpu")
    expected = ours.codec.whole_characters([id_ for id_ in written if id_ not in ours.codec.stop_ids])
    assert ours.generate("the fox", 8, temperature=0).replace(REPLACEMENT, "") == expected
    assert pcformer.load(llama, "cpu").generate("the fox", 8, temperature=0).replace(REPLACEMENT, "") != expected


def test_a_run_knows_whether_its_source_has_changed(llama, tmp_path):
    source = shutil.copytree(llama, tmp_path / "model")
    pcformer.fit(config_from(source, tmp_path))
    origin = Origin.load(RunFolder(tmp_path / "run"))
    (source / "README.md").write_text("Only weights and tokenizer count.")
    assert not has_changed(origin, str(source))
    save_checkpoint(source, "llama", rms_norm_eps=0.1)
    assert has_changed(origin, str(source))
    assert not has_changed(origin, str(tmp_path / "gone"))


def test_a_tokenizer_that_does_not_give_text_back_is_refused(llama, tmp_path):
    path = str(shutil.copytree(llama, tmp_path / "model") / "tokenizer.json")
    broken = Tokenizer.from_file(path)
    broken.pre_tokenizer = pre_tokenizers.Metaspace()
    broken.save(path)
    with pytest.raises(UserError, match="Twowords"):
        pcformer.load(tmp_path / "model")


def test_a_byte_level_tokenizer_that_calls_itself_llamas_keeps_its_spaces(llama, tmp_path):
    """`transformers` 5.15.1 drops them."""
    path = shutil.copytree(llama, tmp_path / "model") / "tokenizer_config.json"
    path.write_text(json.dumps({"tokenizer_class": "LlamaTokenizerFast", "eos_token": END}))
    ours, original = (open_source(str(folder)).tokenizer for folder in (path.parent, llama))
    assert ours.encode("the fox sees") == original.encode("the fox sees")


def test_a_run_keeps_the_chat_template_and_the_stop_tokens(tmp_path):
    theirs = save_chat_checkpoint(tmp_path / "model")
    pcformer.fit(config_from(tmp_path / "model", tmp_path))
    pcformer.export(tmp_path / "run", tmp_path / "exported")
    ours, turn_end = pcformer.load(tmp_path / "exported").codec, theirs.convert_tokens_to_ids(TURN_END)
    assert ours.chat_ids(CHAT) == theirs.apply_chat_template(CHAT, add_generation_prompt=True, return_dict=False)
    assert ours.special.end_ids == [turn_end, 0]
    assert ours.stop_ids == {turn_end, 0}
    spelt_out = ours.chat_ids([{"role": "user", "content": f"a {TURN_END} b"}], reply=False)
    assert spelt_out.count(turn_end) == 1
    assert ours.decode(spelt_out) == f"user: a {TURN_END} b"


def test_a_mistyped_path_is_refused(tmp_path):
    with pytest.raises(UserError, match="neither a folder nor a hub model"):
        started(tmp_path / "absent", tmp_path)


def test_distilgpt2_from_the_hub(tmp_path, capsys):
    name, prompt = "distilbert/distilgpt2", "The history of the telescope begins"
    try:
        open_source(name).download()
    except UserError as error:
        if "cannot be fetched" not in str(error):
            raise
        pytest.skip(str(error))
    settings = {"model.context": 32, "train.batch_tokens": 32}
    ours = started(name, tmp_path, settings).task
    assert not capsys.readouterr().err
    theirs, tokenizer = AutoModelForCausalLM.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    ids = tokenizer(prompt, return_tensors="pt").input_ids
    assert_same_logits(logits_of(ours.model, ids), theirs(ids).logits, 1e-4)
    greedy = theirs.generate(ids, max_new_tokens=12, do_sample=False)[0, ids.shape[1] :]
    assert ours.generate(prompt, max_tokens=12, temperature=0) == tokenizer.decode(greedy)
    prompt = "She opened the door and"
    assert f" {ours.generate(f'{prompt} ', 4, temperature=0)}" == ours.generate(prompt, 4, temperature=0)


def test_the_run_needs_its_source_for_no_command(llama, tmp_path, capsys):
    source, run = shutil.copytree(llama, tmp_path / "model"), str(tmp_path / "run")
    theirs, tokenizer = AutoModelForCausalLM.from_pretrained(llama), AutoTokenizer.from_pretrained(llama)
    fit = ["fit", *flags(settings_from(source, tmp_path, {"model.kind": "shift"}))]
    main(fit)
    shutil.rmtree(source)
    main(fit)
    assert "already finished" in capsys.readouterr().err
    main(["export", run, "--out", str(tmp_path / "exported")])
    capsys.readouterr()

    main(["generate", str(tmp_path / "exported"), "--prompt", "the fox", "--max_tokens", "8", "--temperature", "0"])
    ids = tokenizer("the fox", return_tensors="pt").input_ids
    greedy = theirs.generate(ids, max_new_tokens=8, do_sample=False)[0, ids.shape[1] :]
    assert printable(tokenizer.decode(greedy).rstrip(REPLACEMENT)) in capsys.readouterr().out
    main(["surprise", run, "--input", str(tmp_path / "valid.txt"), "--json"])
    assert json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("end", ["</s>", TURN_END])
def test_generation_stops_at_the_end_tokens_and_at_no_other_special_token(tmp_path, monkeypatch, end):
    save_checkpoint(source := tmp_path / "model", "llama", vocab_size=VOCABULARY + 3, eos_token_id=VOCABULARY + 1)
    theirs = AutoTokenizer.from_pretrained(source)
    theirs.add_special_tokens({"bos_token": END, "eos_token": "</s>"})
    theirs.add_tokens([TURN_END, "<think>"], special_tokens=True)
    theirs.save_pretrained(source)
    pcformer.fit(config_from(source, tmp_path))
    pcformer.export(tmp_path / "run", tmp_path / "exported")

    # Training here puts the start token between documents, so only then does it end a text.
    for model, expected in (source, " sees  Zoë\n."), (tmp_path / "exported", " sees  Zoë\n"):
        script = iter(theirs.encode(f"<think> sees  Zoë\n{END}.{end}a heron", add_special_tokens=False))
        monkeypatch.setattr(Sampling, "choose", lambda *_, script=script: torch.tensor([next(script)]))
        assert pcformer.load(model, "cpu").generate("the fox") == expected
