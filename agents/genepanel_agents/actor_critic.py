"""An actor and a critic for each candidate gene, and their update from replayed transitions."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from genepanel_env.utils.torch_utils import use_one_torch_thread

from .networks import BatchedMLP
from .optimizer import FusedAdam
from .settings import AgentSettings

SHRINKAGE = 0.015
"""Weight of the L2 penalty on the effect critics' outputs."""
LEAST_SQUARES_SHRINKAGE = 0.05
"""The same, for least-squares critics."""
MAX_EFFECT = 1.0
"""Bound on an effect in the actor loss, in standard deviations of the reward."""


class Batch(NamedTuple):
    """Replayed transitions. Except in `actions`, the first axis has length 1 if all agents share them."""

    states: Tensor
    """Shape `(n_agents, batch_size, state_size)`."""
    actions: Tensor
    """Zeros and ones, of shape `(n_agents, batch_size, num_envs)`."""
    rewards: Tensor
    """Shape `(n_agents, batch_size, num_envs)`."""
    next_states: Tensor
    """Shape `(n_agents, batch_size, state_size)`."""
    weights: Tensor
    """Importance-sampling weights, of shape `(n_agents, batch_size)`."""
    gains: Tensor | None = None
    """Each gene's exact effect on coverage and parsimony, in units of `rewards`, which then exclude them. Of
    shape `(n_agents, batch_size, 1)`."""


class ActorCritic(nn.Module):
    """The actors and critics. Agents share no weights, so the summed loss trains each independently.

    Parameters
    ----------
    n_agents
        Number of candidates.
    settings
        Layer sizes, critic type, optimizer settings and device.
    seed
        Seed of the initial weights. All outputs start at zero.
    """

    def __init__(self, n_agents: int, settings: AgentSettings, seed: int = 0) -> None:
        super().__init__()
        generator = torch.Generator().manual_seed(seed)
        sizes = [settings.encoder_sizes[-1], *settings.hidden_sizes, 1]
        self.settings = settings
        self.actors, self.critics = (BatchedMLP(n_agents, sizes, generator) for _ in range(2))
        for networks in (self.actors, self.critics):
            networks.set_output(torch.zeros(n_agents))
        self.to(settings.device)
        self.optimizer = make_optimizer(self.actors, self.critics, settings)

    @torch.no_grad()
    @use_one_torch_thread()
    def compute_logits(self, state: np.ndarray) -> np.ndarray:
        """Return the actors' logits, of shape `(n_agents,)`, for a `state` of shape `(state_size,)`."""
        shared_batch = torch.as_tensor(state, device=self.settings.device)[None]
        return self.actors(shared_batch).ravel().cpu().numpy().astype(float)

    def update(self, batch: Batch, logit_offset: float = 0.0) -> tuple[np.ndarray, dict[str, float]]:
        """Take one gradient step for all agents.

        Parameters
        ----------
        batch
            The replayed transitions.
        logit_offset
            An actor selects its gene with probability `sigmoid(logit - logit_offset)`.

        Returns
        -------
        errors
            Each transition's root-mean-square error, with the shape of `batch.weights`.
        losses
            The mean "actor" and "critic" loss.
        """
        compute_losses = {
            "least_squares": _compute_least_squares_losses,
            "effect": self._compute_effect_losses,
        }.get(self.settings.critic, self._compute_value_losses)
        errors, actor_loss, critic_loss = compute_losses(batch, self.actors(batch.states) - logit_offset)
        self.optimizer.zero_grad()
        (actor_loss + critic_loss).backward()
        self.optimizer.step()
        losses = {"actor": actor_loss.item() / len(batch.actions), "critic": critic_loss.item() / len(errors)}
        return errors.detach().square().mean(dim=2).sqrt().cpu().numpy(), losses

    def _compute_value_losses(self, batch: Batch, logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The paper's losses: each agent's advantage is the temporal-difference error of the team reward."""
        errors = batch.rewards
        if self.settings.critic == "value":
            with torch.no_grad():
                targets = batch.rewards + self.settings.gamma * self.critics(batch.next_states)
            errors = targets - self.critics(batch.states)
        log_probabilities = nn.functional.logsigmoid((2 * batch.actions - 1) * logits)
        actor_loss = -_reduce_losses(errors.detach() * log_probabilities, batch)
        return errors, actor_loss, _reduce_losses(errors**2, batch)

    def _compute_effect_losses(self, batch: Batch, logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The critics jointly regress the reward on the actions, which assigns credit to each gene."""
        effects = self.critics(batch.states)
        centered_actions = batch.actions - batch.actions.mean(dim=2, keepdim=True)
        errors = batch.rewards - (effects * centered_actions).sum(dim=0, keepdim=True)
        critic_loss = _reduce_losses(errors**2, batch) + SHRINKAGE * _reduce_losses(effects**2, batch)
        # A logit update in proportion to the gene's effect is the natural policy gradient.
        return errors, -_reduce_losses(effects.detach() * logits, batch), critic_loss


def _compute_least_squares_losses(batch: Batch, logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Effect critics that are linear, so that a ridge regression fits them exactly to each batch.

    A gene's effect is its own coefficient, plus a multiple of its coverage gain that all genes share.
    """
    actions = (batch.actions - batch.actions.mean(dim=2, keepdim=True)).flatten(1)
    weights = batch.weights[0].repeat_interleave(batch.actions.shape[2])
    root_weights = (weights / weights.sum()).sqrt()
    design, rewards = actions * root_weights, batch.rewards.flatten()
    gains = torch.zeros_like(actions[:, 0]) if batch.gains is None else batch.gains.mean(dim=(1, 2))
    feature, targets = gains @ design, rewards * root_weights
    gain_weight = (feature @ targets / (feature @ feature + 1e-12)).clamp(min=0)
    kernel = design.T @ design  # The dual form, whose size does not grow with the number of agents.
    kernel.diagonal().add_(LEAST_SQUARES_SHRINKAGE)
    dual = torch.cholesky_solve((targets - gain_weight * feature)[:, None], torch.linalg.cholesky(kernel))
    effects = design @ dual[:, 0] + gain_weight * gains
    errors = (rewards - effects @ actions).reshape(batch.rewards.shape)
    advantages = (effects + gains).clamp(-MAX_EFFECT, MAX_EFFECT)[:, None, None]
    return errors, -_reduce_losses(advantages * logits, batch), _reduce_losses(errors**2, batch)


def make_optimizer(actors: nn.Module, critics: nn.Module, settings: AgentSettings) -> FusedAdam:
    """Return Adam, with a separate learning rate for each module's last parameter, its output bias."""
    parameter_groups = []
    for networks, bias_learning_rate in (
        (actors, settings.actor_bias_learning_rate),
        (critics, settings.critic_bias_learning_rate),
    ):
        *other_parameters, output_bias = networks.parameters()
        parameter_groups += [
            {"params": other_parameters, "lr": settings.learning_rate},
            {"params": [output_bias], "lr": bias_learning_rate},
        ]
    return FusedAdam(parameter_groups, eps=settings.adam_epsilon)


def _reduce_losses(losses: Tensor, batch: Batch) -> Tensor:
    """Weighted mean over transitions and panels, summed over agents."""
    return (losses.mean(dim=2) * batch.weights).mean(dim=1).sum()
