"""Balance CartPole by proximal policy optimisation (PPO). An episode's return is 500 at most."""

import argparse
from pathlib import Path

import gymnasium as gym
import numpy as np
from matplotlib.figure import Figure

import treadle as td
import treadle.nn.functional as F
from treadle import nn
from treadle.distributions import Categorical

ENVIRONMENTS, HORIZON, EPOCHS, BATCH = 8, 64, 10, 128
DISCOUNT, LAMBDA, CLIP = 0.98, 0.9, 0.2


def mlp(outputs):
    return nn.Sequential(
        nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs)
    )


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.actor, self.critic = mlp(2), mlp(1)

    @td.capture
    def act(self, states):
        policy = Categorical(logits=self.actor(states))
        actions = policy.sample()
        return actions, policy.log_prob(actions)

    def value(self, states):
        return self.critic(states).squeeze(-1)

    def loss(self, states, actions, old_log_probs, advantages, targets):
        ratio = (Categorical(logits=self.actor(states)).log_prob(actions) - old_log_probs).exp()
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        gain = td.minimum(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages)
        return 0.5 * F.mse_loss(self.value(states), targets) - gain.mean()


def play(agent, env, seed, returns):
    """Yield one transition after another for ever, and append to `returns` as episodes end."""
    states, _ = env.reset(seed=seed)
    totals = np.zeros(ENVIRONMENTS)
    while True:
        actions, log_probs = agent.act(states)
        reached, rewards, fell, timed_out, _ = env.step(actions.numpy())
        ended = fell | timed_out
        totals += rewards
        returns.extend(totals[ended])
        totals[ended] = 0
        yield states, actions, log_probs, rewards.astype(np.float32), reached, fell, ended
        states = env.reset(options={"reset_mask": ended})[0] if ended.any() else reached


@td.no_grad()
def rollout(agent, transitions):
    """The arguments of `Agent.loss` for the next steps, with generalised advantage estimates."""
    columns = zip(*(next(transitions) for _ in range(HORIZON)), strict=True)
    states, actions, log_probs, rewards, reached, fell, ended = (
        td.from_numpy(np.stack(column)) for column in columns
    )
    values = agent.value(states)
    advantages = rewards + DISCOUNT * agent.value(reached) * ~fell - values
    for t in reversed(range(HORIZON - 1)):
        advantages[t] += DISCOUNT * LAMBDA * advantages[t + 1] * ~ended[t]
    return [x.flatten(0, 1) for x in (states, actions, log_probs, advantages, advantages + values)]


def plot(returns, path):
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(np.cumsum(returns), returns, ".")
    axes.set(xlabel="steps", ylabel="return of an episode", title="PPO on CartPole")
    figure.savefig(path)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=100, help="of playing and then learning")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", type=Path, default="ppo.png")
    args = parser.parse_args(arguments)

    td.manual_seed(args.seed)
    options = {"autoreset_mode": gym.vector.AutoresetMode.DISABLED}
    env = gym.make_vec("CartPole-v1", ENVIRONMENTS, "sync", options)
    agent, returns = Agent(), []
    transitions = play(agent, env, args.seed, returns)
    optimizer = td.optim.Adam(agent.parameters(), lr=1e-3)
    schedule = td.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, args.rounds)
    train = td.capture_step(agent.loss, optimizer, max_grad_norm=0.5)

    for done in range(1, args.rounds + 1):
        experience = td.utils.data.TensorDataset(*rollout(agent, transitions))
        for _ in range(EPOCHS):
            for batch in td.utils.data.DataLoader(experience, BATCH, shuffle=True):
                train(*batch)
        schedule.step()
        if done % 10 == 0 or done == args.rounds:
            steps = done * HORIZON * ENVIRONMENTS
            print(f"{steps:6} steps  mean return of 20 episodes {np.mean(returns[-20:]):.1f}")
    plot(returns, args.plot)
    print(f"The plot is in {args.plot}")


if __name__ == "__main__":
    main()
