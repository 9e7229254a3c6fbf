"""The batched agent update, against a loop over a module and an optimizer for each gene."""

import copy
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from genepanel_agents.actor_critic import ActorCritic, Batch, make_optimizer
from genepanel_agents.networks import BatchedMLP
from genepanel_agents.settings import PRESETS, Settings

from .measure import Row, format_number, format_ratio, time_interleaved

AGENT_COUNT = 1000
CHECKED_UPDATE_COUNT = 3  # Output layers start at zero, so the first update leaves the others as they are.


def measure_update(data_directory: Path | None) -> Iterator[Row]:
    torch.set_num_threads(1)
    for preset, settings in PRESETS.items():
        batched, batch = ActorCritic(AGENT_COUNT, settings), _generate_batch(settings)
        looped = _convert_to_modules(batched)
        for _ in range(CHECKED_UPDATE_COUNT):
            batched.update(batch)
            looped.update(batch)
        with torch.no_grad():
            actual, expected = (
                torch.cat([a.actors(batch.states), a.critics(batch.states)]) for a in (batched, looped)
            )
        ours, theirs = time_interleaved(partial(batched.update, batch), partial(looped.update, batch))
        yield {
            "preset": preset,
            "batched, ms": format_number(ours),
            "loop, ms": format_number(theirs),
            "ratio": format_ratio(theirs / ours),
            "relative difference in outputs": f"{(actual - expected).norm() / expected.norm():.0e}",
        }


def _generate_batch(settings: Settings) -> Batch:
    """The paper's agents each replay their own steps. With other critics, all replay the same."""
    torch.manual_seed(0)
    shape = (AGENT_COUNT if settings.critic == "value" else 1, settings.batch_size)
    states, next_states = torch.rand(2, *shape, settings.encoder_sizes[-1])
    actions = torch.rand(AGENT_COUNT, settings.batch_size, settings.num_envs).round()
    return Batch(states, actions, torch.randn(*shape, settings.num_envs), next_states, torch.ones(shape))


def _convert_to_modules(agents: ActorCritic) -> ActorCritic:
    """Return a copy with the same weights and losses. It keeps a single backward pass, to its advantage."""
    looped = copy.deepcopy(agents)
    looped.actors, looped.critics = _ModuleLoop(agents.actors), _ModuleLoop(agents.critics)
    pairs = zip(looped.actors, looped.critics, strict=True)
    looped.optimizer = _OptimizerLoop(make_optimizer(*pair, agents.settings) for pair in pairs)
    return looped


class _ModuleLoop(nn.ModuleList):
    def __init__(self, networks: BatchedMLP) -> None:
        super().__init__()
        for gene in range(AGENT_COUNT):
            layers = []
            for weight, bias in zip(networks.weights, networks.biases, strict=True):
                linear = nn.Linear(*weight.shape[1:])
                linear.load_state_dict({"weight": weight[gene].T, "bias": bias[gene, 0]})
                layers += [linear, nn.ReLU()]
            self.append(nn.Sequential(*layers[:-1]))

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.stack(
            [
                module(agent_inputs)
                for module, agent_inputs in zip(self, inputs.expand(AGENT_COUNT, -1, -1), strict=True)
            ]
        )


class _OptimizerLoop(list):
    def zero_grad(self) -> None:
        for optimizer in self:
            optimizer.zero_grad()

    def step(self) -> None:
        for optimizer in self:
            optimizer.step()
