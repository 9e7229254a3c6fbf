"""TorchRL's multi-agent PPO on the PettingZoo environment. Needs `pip install ".[torchrl]"`.

Each gene has its own actor, and one centralized critic sees all observations.
"""

import pettingzoo
import torch
from tensordict.nn import TensorDictModule
from torchrl.envs import ExplorationType, PettingZooWrapper, set_exploration_type
from torchrl.modules import MultiAgentMLP, ProbabilisticActor
from torchrl.objectives import ClipPPOLoss

import genepanel_env  # noqa: F401 (importing it registers the tasks)

ENV_ID = "genepanel/Planted-v0"  # For real data: AssayPanel-v0, data=..., size=50.
BATCHES, BATCH_SIZE, EPOCHS = 30, 32, 4
OBSERVATION, REWARD = ("gene", "observation"), ("next", "gene", "reward")  # gene_0, ... form one group.

torch.manual_seed(0)
parallel_env = pettingzoo.make("parallel", ENV_ID)
env = PettingZooWrapper(parallel_env, seed=0)
agent_count, feature_count = env.observation_spec[OBSERVATION].shape


def create_network(name: str, output_count: int, *, centralized: bool) -> TensorDictModule:
    layers = MultiAgentMLP(
        feature_count,
        output_count,
        agent_count,
        centralized=centralized,
        share_params=centralized,
        depth=1,
        num_cells=16,
    )
    return TensorDictModule(layers, [OBSERVATION], [("gene", name)])


actor = ProbabilisticActor(
    create_network("logits", 2, centralized=False),
    in_keys={"logits": ("gene", "logits")},
    out_keys=[env.action_key],
    distribution_class=torch.distributions.Categorical,
    return_log_prob=True,
)
critic = create_network("value", 1, centralized=True)
loss = ClipPPOLoss(actor, critic, entropy_bonus=False)
loss.set_keys(action=env.action_key, value=("gene", "value"))
optimizer = torch.optim.Adam(loss.parameters(), 1e-2)


@torch.no_grad()
def collect_rollout(policy: torch.nn.Module | None, exploration: ExplorationType = ExplorationType.RANDOM):
    with set_exploration_type(exploration):
        return env.rollout(BATCH_SIZE, policy, break_when_any_done=False)


random_reward = collect_rollout(None)[REWARD].mean()

for _ in range(BATCHES):
    batch = collect_rollout(actor)
    with torch.no_grad():  # An episode is one step, so its return is its reward.
        batch["value_target"] = batch[REWARD]
        advantage = batch[REWARD] - critic(batch)["gene", "value"]
        batch["advantage"] = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
    for _ in range(EPOCHS):
        losses = loss(batch)
        optimizer.zero_grad()
        (losses["loss_objective"] + losses["loss_critic"]).backward()
        optimizer.step()

batch = collect_rollout(actor, ExplorationType.MODE)
problem, logits = parallel_env.problem, batch["gene", "logits"][-1].diff().numpy().ravel()
names = problem.names(problem.constraints.choose(logits, logits > 0))
print(f"random {random_reward:.2f}, trained {batch[REWARD].mean():.2f}:", *names)
