"""Reinforcement learning, where forward passes that act come between the updates."""

import copy

import torch
import torch.nn.functional as F
from torch import optim
from torch.optim.optimizer import register_optimizer_step_post_hook
from transformer import cross_entropy
from zoo.programs import program
from zoo.programs.parts import decoder, descend, floats, follow, ids, mlp


@program()
def deep_q(job):
    """Four actions for each update, and a target network that is overwritten now and then."""
    network = mlp(64, 256, 256, 6)
    target, optimizer = copy.deepcopy(network).requires_grad_(False), optim.Adam(network.parameters())
    job.runs(network, target)
    for step in job.steps(24):
        with torch.no_grad():
            for _ in range(4):
                network(floats(1, 64)).argmax().item()
        values = network(floats(64, 64)).gather(1, ids(64, 1, below=6))
        descend(optimizer, F.smooth_l1_loss(values, target(floats(64, 64)).amax(1, keepdim=True)))
        if step % 8 == 7:
            target.load_state_dict(network.state_dict())


@program()
def delayed_actor(job):
    """TD3: twin critics are updated twice for each update of the actor."""
    actor, critics = mlp(17, 200, 6), torch.nn.ModuleList(mlp(23, 200, 200, 1) for _ in range(2))
    old_actor, old_critics = (copy.deepcopy(model).requires_grad_(False) for model in (actor, critics))
    for_actor, for_critics = optim.Adam(actor.parameters()), optim.Adam(critics.parameters())
    job.runs(actor, critics, old_actor, old_critics)
    for _ in job.steps(12):
        for _ in range(2):
            states, taken = floats(100, 17), floats(100, 23)
            following = torch.cat([states, old_actor(states)], 1)
            returns = torch.minimum(*(critic(following) for critic in old_critics))
            descend(for_critics, sum(F.mse_loss(critic(taken), returns) for critic in critics))
        descend(for_actor, -critics[0](torch.cat([states, actor(states)], 1)).mean())
        follow(old_actor, actor)
        follow(old_critics, critics)


@program()
def sampled_answers(job):
    """As in GRPO, the policy writes its own batch, one forward pass for each token."""
    policy = decoder()
    optimizer = optim.AdamW(policy.parameters())
    job.runs(policy)
    for _ in job.steps(8):
        tokens = ids(8, 24)
        with torch.no_grad():
            for _ in range(6):
                tokens = torch.cat([tokens, policy(job.fed(tokens))[:, -1:].argmax(-1)], 1)
        descend(optimizer, cross_entropy(policy(job.fed(tokens)), tokens))


@program("stable_baselines3")
def baselines_a2c(job):
    import stable_baselines3

    # The null GPU computes no values that could be checked.
    torch.distributions.Distribution.set_default_validate_args(False)
    settings = {"net_arch": [128, 128], "ortho_init": False}
    agent = stable_baselines3.A2C("MlpPolicy", "Pendulum-v1", policy_kwargs=settings, device="cuda", seed=0)
    job.runs(agent.policy)
    with register_optimizer_step_post_hook(lambda *_: job.end_step()):
        agent.learn(5 * 12)
