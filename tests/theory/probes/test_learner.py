"""Token rows, greedy decoding and marking."""

from random import Random

import pytest
import torch

from pcformer.config import override
from pcformer.data.batches import Batch
from pcformer.model.decoder import count_parameters
from pcformer.model.vocabulary import IGNORE
from pcformer.theory.probes import TASKS, Probe
from pcformer.theory.probes.evaluation import END, Evaluator, expected
from pcformer.theory.probes.formal import ProbeExample
from pcformer.theory.probes.learner import Learner, ProbeData, Symbols
from pcformer.theory.probes.plan import Lengths
from tests.support import randomise

SMALL = {"model.width": 16, "model.heads": 2, "train.batch_tokens": 256}
SHORT, LONG = Lengths(2, 6), Lengths(7, 12)


def candidates(name, **changes):
    return Probe(tasks=[name], train_lengths=SHORT, test_lengths=LONG, settings=SMALL, **changes).candidates()


def spelt(symbols, ids):
    return [None if index == IGNORE else symbols.names[index] for index in ids.tolist()]


def test_a_label_is_read_at_the_last_symbol():
    symbols = Symbols(TASKS["parity"])
    batch = symbols.batch([ProbeExample("ab", ("yes",))], size=4)
    assert spelt(symbols, batch.inputs[0, : batch.lengths[0]]) == ["<start>", "a", "b"]
    assert spelt(symbols, batch.targets[0]) == [None, None, "yes", None]


def test_a_string_is_predicted_one_symbol_ahead():
    symbols = Symbols(TASKS["reverse"])
    batch = symbols.batch([ProbeExample("ab", ("b", "a"))], size=6)
    assert spelt(symbols, batch.inputs[0]) == ["<start>", "a", "b", "=", "b", "a"]
    assert spelt(symbols, batch.targets[0]) == [None, None, None, "b", "a", END]


def test_every_task_has_batches_of_one_shape():
    config = candidates("first")[0].config
    for task in TASKS.values():
        data = ProbeData(config, task, SHORT)
        shapes = {data.step_batch(step).micro_batches[0].inputs.shape for step in range(5)}
        assert shapes == {(256 // data.row_size, data.row_size)}


def test_twins_have_as_many_parameters_and_see_the_same_examples():
    predictive, plain, no_memory = (candidate.config for candidate in candidates("dyck2"))
    task = TASKS["dyck2"]
    sizes = [count_parameters(Learner(config, Symbols(task)).model) for config in (predictive, plain, no_memory)]
    assert max(sizes) < 1.02 * min(sizes)

    def inputs(config, step=3):
        return torch.cat([batch.inputs for batch in ProbeData(config, task, SHORT).step_batch(step).micro_batches])

    assert inputs(predictive).equal(inputs(override(plain, {"train.accumulation": 2})))
    assert not inputs(predictive).equal(inputs(predictive, step=4))
    assert not inputs(predictive).equal(inputs(override(predictive, {"seed": 1})))


def answer_by_whole_passes(learner, example):
    symbols, said = learner.codec, []
    while len(said) < len(expected(symbols.task, example)) and END not in said:
        inputs = torch.tensor([symbols.prompt(example.word) + symbols.ids(said)])
        logits = learner.model.logits(Batch(inputs, inputs))[0, -1]
        said.append(symbols.names[max(symbols.answer_ids, key=lambda index: logits[index])])
    return tuple(said)


@pytest.mark.parametrize("name", ["duplicate", "cycle_navigation"])
def test_batched_decoding_equals_one_whole_pass_for_each_symbol(name, monkeypatch):
    monkeypatch.setattr("pcformer.theory.probes.learner._CPU_BATCH_TOKENS", 100)
    task, rng = TASKS[name], Random(0)
    examples = [task.draw(rng, length) for length in (3, 12, 1, 7, 7, 2, 9, 5, 11, 4)]
    for candidate in candidates(name, variants=["predictive", "plain"], positions=["rotary", "learned"]):
        learner = Learner(override(candidate.config, {"model.tie_embeddings": False}), Symbols(task))
        output = randomise(learner.model).vocabulary.output_weight.data
        output[learner.codec.ids([END])] = output[learner.codec.ids(task.answers)].mean(0)  # So strings run on.
        answers = learner.answer(examples)
        assert answers == [answer_by_whole_passes(learner, example) for example in examples]
        assert len(set(answers)) > 1


def test_a_string_that_has_ended_is_decoded_no_further():
    task, passes = TASKS["duplicate"], []
    learner = Learner(candidates("duplicate")[0].config, Symbols(task))
    learner.model.decoder.register_forward_hook(lambda module, inputs, output: passes.append(len(output.hidden)))
    end, a = learner.codec.ids([END, "a"])
    script = iter([[a, end, a], [end, a], [end]])
    learner.model.vocabulary.logits = lambda hidden: torch.eye(len(learner.codec.names))[next(script)]
    answers = learner.answer([task.draw(Random(0), length) for length in (9, 8, 7)])
    assert answers == [("a", END), (END,), ("a", "a", END)]
    assert passes == [3, 2, 1]


@pytest.mark.parametrize("name", TASKS)
def test_the_oracle_gets_full_marks(name):
    task = TASKS[name]
    end = (END,) if task.writes_strings else ()
    accuracies = Evaluator(task, SHORT, LONG, 2).score(
        lambda examples: [task.solve(word) + end for word, _ in examples]
    )
    assert accuracies["long"]["at"] == task.lengths(7, 12)
    assert {share for each in accuracies.values() for share in each["accuracy"] + each["token_accuracy"]} == {1}


def test_always_saying_no_scores_chance_on_the_hard_set_too():
    accuracies = Evaluator(TASKS["dyck1"], SHORT, LONG, 8).score(lambda examples: [("no",)] * len(examples))
    assert set(accuracies) == {"short", "long", "short_hard", "long_hard"}
    assert {share for each in accuracies.values() for share in [each["chance"], *each["accuracy"]]} == {0.5}


def test_a_string_without_its_end_is_wrong_but_scores_per_token():
    accuracies = Evaluator(TASKS["reverse"], SHORT, LONG, 2).score(
        lambda examples: [(*e.answer, "a") for e in examples]
    )
    assert set(accuracies["long"]["accuracy"]) == {0}
    assert accuracies["long"]["token_accuracy"] == pytest.approx([n / (n + 1) for n in range(7, 13)])
