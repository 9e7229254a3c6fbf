"""The settings of a run, and their presets. No numerical library is imported, so `--help` is fast."""

from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, Literal, Self

from genepanel_env.errors import InputError
from genepanel_env.settings import (
    ProblemSettings,
    RewardSettings,
    check_choices,
    check_integers,
    check_ranges,
    extract_settings,
    format_option,
)
from genepanel_env.settings.migration import VERSION_1_PROBLEM_OPTIONS
from genepanel_env.settings.reward import get_assay_reward_settings

DEFAULT_REWARD = get_assay_reward_settings(None)

Critic = Literal["least_squares", "effect", "value", "none"]
FinalPanel = Literal["policy", "best"]


@dataclass(frozen=True, kw_only=True)
class AgentSettings:
    """Hyperparameters of the agents and of the training loop."""

    steps: int = 80
    """Maximum number of training steps. 0 returns the initial panel."""
    num_envs: int = 16
    """Panels sampled in each step and scored on the same cells. Rewards are standardized across them."""
    warmup_fraction: float = 0.01
    """Initial fraction of the steps that fills the replay buffer without updating the agents."""
    warm_start: float = 5.0
    """Initial logit advantage of the priors' genes. Above 50 genes it grows with the panel size."""
    critic: Critic = "least_squares"
    """The critics' target: each gene's effect on the reward, by least_squares or by a network (effect);
    the state value, as in the paper; or none."""
    exact_gains: bool = True
    """Give least-squares critics each gene's closed-form gain in coverage for the current panel."""
    convergence_tolerance: float = 0.03
    """Stop early when two sampled panels differ in under this fraction of their genes. 0 never stops."""
    gamma: float = 0.9
    """Discount factor of value critics."""
    hidden_sizes: tuple[int, ...] = (16, 8)
    """Hidden layer sizes of each actor and critic."""
    learning_rate: float = 0.01
    """Adam's learning rate for the actors' and critics' weights."""
    actor_bias_learning_rate: float = 2.5
    """Learning rate of each actor's output bias, the state-independent part of its logit."""
    critic_bias_learning_rate: float = 1.5
    """Learning rate of each critic's output bias."""
    adam_epsilon: float = 1.0
    """Adam's epsilon. A large value keeps updates proportional to gradients; a small one normalizes them."""
    buffer_size: int = 16
    """Capacity of the replay buffer, in steps."""
    batch_size: int = 16
    """Steps sampled from the replay buffer for each update."""
    priority_exponent: float = 0.6
    """Exponent that converts a prediction error to a replay priority. 0 samples uniformly."""
    encoder_sizes: tuple[int, ...] = (32, 16)
    """Layer sizes of the state encoder. The last is the size of the state."""
    encoder_epochs: int = 1
    """Gradient steps of the state encoder in each training step."""
    final_panel: FinalPanel = "policy"
    """Return the policy's most probable genes, or the sampled panel with the highest reward."""
    threads: int | None = None
    """Threads that score panels. All cores by default; the result does not depend on it."""
    device: str = "cpu"
    """Where the networks, PCA and neighbor search run: cpu or cuda."""

    def __post_init__(self) -> None:
        for name in ("hidden_sizes", "encoder_sizes"):
            object.__setattr__(self, name, tuple(getattr(self, name)))
            if min(sizes := getattr(self, name), default=1) < 1:
                raise InputError(f"{format_option(name)} takes layer sizes of at least 1, not {list(sizes)}")
        if not self.encoder_sizes:
            raise InputError("--encoder-sizes takes at least one layer size, not []")
        check_ranges(self, convergence_tolerance=(0, 1))
        check_choices(self, critic=Critic, final_panel=FinalPanel)
        check_integers(
            self, steps=(0, None), num_envs=(1, 4096), buffer_size=(1, 100_000), batch_size=(1, 4096)
        )
        check_integers(self, encoder_epochs=(0, None), threads=(1, None))
        check_ranges(
            self, warmup_fraction=(0, 1), warm_start=(0, None), gamma=(0, 1), priority_exponent=(0, 1)
        )
        check_ranges(
            self,
            learning_rate=(0, None),
            actor_bias_learning_rate=(0, None),
            critic_bias_learning_rate=(0, None),
            adam_epsilon=(1e-12, None),
        )
        if self.critic in ("least_squares", "effect") and self.num_envs < 2:
            raise InputError(
                f"--num-envs must be at least 2 with --critic {self.critic}, not {self.num_envs}"
            )


@dataclass(frozen=True, kw_only=True)
class Settings(AgentSettings, RewardSettings, ProblemSettings):
    """All settings of a run: those of `ProblemSettings`, `RewardSettings` and `AgentSettings`."""

    explicit_names: ClassVar[frozenset[str]]
    """The fields that the caller named. Only these, and values other than the defaults, must match when a
    run is resumed."""

    assay_model: bool = True
    """Score genes on simulated assay counts, normalized within the panel, instead of on the input values."""
    alpha: float = DEFAULT_REWARD.alpha
    """Weight of the quality terms in the reward. The parsimony term has weight 1 - alpha."""
    coverage_weight: float | None = None
    """Weight of the coverage term: how well the panel linearly predicts each population, including rare ones.
    None: 1.25 with --size, and 0.5 without."""
    discriminant_weight: float | None = None
    """Weight of the posterior of the correct population, which protects rare and closely related ones.
    None: 2.5, or 0 for 100 genes or more."""
    subsample: float = DEFAULT_REWARD.subsample
    """Fraction of the cells sampled in each step."""
    max_subsample: int | None = DEFAULT_REWARD.max_subsample
    """Maximum number of cells sampled in each step. None, with --subsample 1, uses all."""

    def __new__(cls, **values: Any) -> Self:
        settings = super().__new__(cls)
        is_copy = len(values) == len(fields(cls))  # As from `dataclasses.replace`.
        object.__setattr__(settings, "explicit_names", frozenset(() if is_copy else values))
        return settings

    def __post_init__(self) -> None:
        for base_class in (ProblemSettings, RewardSettings, AgentSettings):
            base_class.__post_init__(self)

    @property
    def reward(self) -> RewardSettings:
        """The reward settings, with the default weights resolved."""
        return extract_settings(self, RewardSettings).resolve_weights(self.order_size)


PRESETS = {
    "default": Settings(),
    "paper": Settings(
        assay_model=False,
        allow_categories=VERSION_1_PROBLEM_OPTIONS["allow_categories"],
        prefilter_methods=VERSION_1_PROBLEM_OPTIONS["prefilter_methods"],
        prior_methods=("cellbrf", "gene_basis", "hrg"),
        discriminant_weight=0.0,
        convergence_tolerance=0.0,
        selector_preset="published",
        max_screened_genes=None,
        extra_candidates=0,
        pseudo_label_method="louvain",
        holdout=0.0,
        coverage_weight=0.0,
        subsample=1.0,
        max_subsample=None,
        steps=400,
        num_envs=1,
        warmup_fraction=0.5,
        warm_start=0.0,
        critic="value",
        hidden_sizes=(64, 8),
        learning_rate=1e-5,
        actor_bias_learning_rate=1e-5,
        critic_bias_learning_rate=1e-5,
        adam_epsilon=1e-8,
        buffer_size=400,
        batch_size=32,
        encoder_sizes=(256, 128, 64),
        encoder_epochs=10,
        final_panel="best",
    ),
}


def preset_settings(preset: str = "default", **changes: Any) -> Settings:
    """Return a preset's settings, with some fields changed.

    Parameters
    ----------
    preset
        "default", or "paper" for the published RiGPS method.
    **changes
        Values for any fields of `Settings`.

    Returns
    -------
    The validated settings.
    """
    if preset not in PRESETS:
        raise InputError(f"--preset takes {', '.join(PRESETS)}, not {preset!r}")
    settings = replace(PRESETS[preset], **changes)
    object.__setattr__(settings, "explicit_names", frozenset(changes))
    return settings
