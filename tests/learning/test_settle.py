"""Settling a chain of modules, against backprop and against a linear network's equilibrium in closed form."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import pcformer
from pcformer.learning import Nudge, Solver

SOLVERS = ["errors", "local", "states"]


def problem(block=lambda: nn.Sequential(nn.Linear(4, 4), nn.Tanh()), depth=4):
    torch.manual_seed(0)
    return nn.Sequential(*(block() for _ in range(depth))).double(), *torch.randn(2, 6, 4).double()


def squared_error(target):
    return lambda output: (output - target).square().sum() / 2


def gradients(network):
    found = [parameter.grad for parameter in network.parameters()]
    network.zero_grad()
    return found


@pytest.mark.parametrize(("solver", "iterations"), [("errors", None), ("local", None), ("states", 150)])
def test_as_the_nudge_vanishes_the_gradients_are_backprops(solver, iterations):
    network, x, y = problem()
    squared_error(y)(network(x)).backward()
    expected = gradients(network)
    pcformer.settle(network, x, squared_error(y), solver, iterations, nudge=1e-7, precision="unit")
    torch.testing.assert_close(gradients(network), expected, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("nudge", [0.4, -0.3])
@pytest.mark.parametrize("solver", SOLVERS)
def test_a_linear_network_settles_at_its_closed_form(solver, nudge):
    network, x, y = problem(lambda: nn.Linear(4, 4, bias=False), depth=3)
    settled = pcformer.settle(network, x, squared_error(y), solver, 150, nudge, "unit")
    found = gradients(network)

    # E is quadratic in the two states, so its stationary point solves one linear system.
    (a, b, c), eye = (layer.weight.detach() for layer in network), torch.eye(4).double()
    hessian = torch.cat([torch.cat([eye + b.T @ b, -b.T], 1), torch.cat([-b, eye + nudge * c.T @ c], 1)])
    first, second = torch.linalg.solve(hessian, torch.cat([x @ a.T, nudge * y @ c], 1).T).T.chunk(2, 1)
    errors = first - x @ a.T, second - first @ b.T
    torch.testing.assert_close(settled.states, [first, second])
    expected = [-errors[0].T @ x / nudge, -errors[1].T @ first / nudge, (second @ c.T - y).T @ second]
    torch.testing.assert_close(found, expected)
    energy = sum(error.square().sum() / 2 for error in errors) / nudge + squared_error(y)(second @ c.T)
    torch.testing.assert_close(settled.energy, energy)
    torch.testing.assert_close(settled.loss, squared_error(y)(network(x)).detach())


@pytest.mark.parametrize("solver", ["local", "states"])
@pytest.mark.parametrize("iterations", [1, 2, 3, 4])
def test_after_k_iterations_a_change_of_target_has_reached_exactly_the_last_k_states(solver, iterations):
    network, x, y = problem(depth=6)
    first, second = (pcformer.settle(network, x, squared_error(t), solver, iterations, 0.01) for t in (y, -y))
    changed = [not a.equal(b) for a, b in zip(first.states, second.states, strict=True)]
    assert changed == [False] * (5 - iterations) + [True] * iterations


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("iterations", [1, 2, 3])
@torch.no_grad()
def test_the_energy_is_that_of_the_states_before_they_have_settled_too(solver, iterations):
    network, x, y = problem()
    settled = pcformer.settle(network, x, squared_error(y), solver, iterations, 0.2, "unit")
    predictions = [block(z) for block, z in zip(network, [x, *settled.states], strict=True)]
    errors = sum((z - f).square().sum() / 2 for z, f in zip(settled.states, predictions, strict=False))
    torch.testing.assert_close(settled.energy, errors / 0.2 + squared_error(y)(predictions[-1]))


def test_a_block_that_no_message_has_reached_does_not_run_again():
    network, x, y = problem(depth=6)
    calls = []
    for module in network:
        module.register_forward_hook(lambda module, *_: calls.append(module))
    pcformer.settle(network, x, squared_error(y), "local", 3, 0.01)
    # Each runs in the forward pass and for its gradients, and between them only once its input has moved.
    assert [calls.count(module) for module in network] == [2, 2, 2, 2, 3, 4]


@pytest.mark.parametrize("solver", SOLVERS)
def test_dropout_running_statistics_and_the_generator_are_as_in_one_forward_pass(solver):
    network, x, y = problem(
        lambda: nn.Sequential(nn.ReLU(True), nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.3)), 2
    )
    twin = copy.deepcopy(network)
    torch.manual_seed(1)
    squared_error(y)(twin(x.clone())).backward()
    generator = torch.get_rng_state()
    torch.manual_seed(1)
    pcformer.settle(network, x, squared_error(y), solver, 40, 1e-9, "unit")
    assert torch.get_rng_state().equal(generator)
    torch.testing.assert_close(network.state_dict(), twin.state_dict())
    torch.testing.assert_close(gradients(network), gradients(twin), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("solver", ["errors", "local"])
@pytest.mark.parametrize("scale", [1e-3, 1e3])
def test_the_nudge_finds_its_strength_whatever_the_scale_of_the_loss(solver, scale):
    network, x, y = problem()
    nudge = Nudge(strength=0.1)
    for _ in range(45):
        settled = pcformer.settle(network, x, lambda output: scale * squared_error(y)(output), solver, nudge=nudge)
    assert settled.strength == pytest.approx(0.1, rel=0.02)
    assert settled.energy < settled.loss
    unsteered = pcformer.settle(network, x, lambda output: scale * squared_error(y)(output), solver)
    assert unsteered.strength == pytest.approx(0.03, rel=0.3)


@pytest.mark.parametrize("solver", ["errors", "local"])
def test_a_diverging_inference_is_counted_and_repeated_with_a_smaller_nudge(solver):
    network, x, y = problem(lambda: nn.Linear(4, 4))
    nudge = Nudge(size=1e5)
    settled = pcformer.settle(network, x, squared_error(y), solver, nudge=nudge)
    found = gradients(network)
    assert (settled.diverged, nudge.diverged, nudge.size) == (True, 1, pytest.approx(settled.nudge))
    assert settled.strength < 1
    assert settled.nudge < 1e3
    pcformer.settle(network, x, squared_error(y), solver, nudge=settled.nudge)
    torch.testing.assert_close(found, gradients(network))


def test_an_alternating_nudge_changes_its_sign_at_each_step():
    network, x, y = problem()
    nudge = Nudge(sign="alternating")
    assert [pcformer.settle(network, x, squared_error(y), nudge=nudge).nudge > 0 for _ in range(3)] == [1, 0, 1]


def test_a_users_solver_trains_a_users_network():
    class Sweep(Solver):
        def step(self, inference):
            for index in reversed(range(len(inference.blocks))):
                for name in inference.outputs[index]:
                    inference.accept_feedback(name)
                    inference.move(name)
                inference.send(index)

    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(2, 16), nn.Sequential(nn.Tanh(), nn.Linear(16, 16), nn.Tanh()), nn.Linear(16, 2))
    x, nudge, optimizer = torch.randn(64, 2), Nudge(), torch.optim.Adam(network.parameters(), 0.03)
    for _ in range(60):
        optimizer.zero_grad()
        settled = pcformer.settle(network, x, lambda y: F.cross_entropy(y, (x.prod(1) > 0).long()), Sweep(), 2, nudge)
        optimizer.step()
    assert settled.loss < 0.1


@pytest.mark.parametrize(
    ("modules", "loss", "solver", "message"),
    [
        ([nn.Linear(4, 4)], torch.sum, "errors", "at least two modules"),
        ([nn.Linear(4, 4), nn.Linear(4, 4)], torch.abs, "errors", "one number"),
        ([nn.GRU(4, 4), nn.Linear(4, 4)], torch.sum, "errors", "Module 0, a GRU"),
        ([nn.Linear(4, 4), nn.Linear(4, 4)], torch.sum, "lcoal", "Did you mean local"),
        ([nn.Linear(4, 4), nn.Linear(4, 4)], torch.sum, "elsewhere:Mine", "never imports code"),
    ],
)
def test_mistakes_are_named(modules, loss, solver, message):
    with pytest.raises(pcformer.UserError, match=message):
        pcformer.settle(modules, torch.randn(3, 4), loss, solver)
    assert all(parameter.requires_grad for module in modules for parameter in module.parameters())
