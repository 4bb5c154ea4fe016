# ruff: noqa
import treadle as td
from treadle.distributions import Normal, TanhTransform, TransformedDistribution

policy = td.nn.Linear(8, 2 * 3)


@td.capture
def act(state):
    mean, log_std = policy(state).chunk(2, -1)
    squashed = TransformedDistribution(Normal(mean, log_std.exp()), TanhTransform(cache_size=1))
    action = squashed.rsample()
    return action, squashed.log_prob(action).sum(-1)


action, log_prob = act(td.randn(32, 8))  # [32, 3] and [32]
