"""Sampled actions differ between the libraries, so what is compared starts from fixed data."""

import numpy as np
from seeded import initialized, report
from stable_baselines3 import DQN, PPO, SAC


def small():
    return {"policy_kwargs": {"net_arch": [8]}, "seed": 0, "device": "cpu"}


# DQN draws only with NumPy.
dqn = DQN("MlpPolicy", "CartPole-v1", learning_starts=16, learning_rate=0.01, **small())
initialized(dqn.policy)
dqn.learn(64)
report("DQN", [dqn.logger.name_to_value["train/loss"], next(dqn.q_net.parameters()).sum().item()])

ppo = PPO("MlpPolicy", "CartPole-v1", n_steps=32, batch_size=16, tensorboard_log="logs", **small())
sac = SAC("MlpPolicy", "Pendulum-v1", learning_starts=16, batch_size=8, buffer_size=64, **small())
for model in ppo, sac:
    name, before = type(model).__name__, model.policy.parameters_to_vector()
    model.learn(32).save(name)
    after, restored = model.policy.parameters_to_vector(), type(model).load(name, device="cpu")
    state = model.observation_space.sample()
    actions = [m.predict(state, deterministic=True)[0] for m in (model, restored)]
    report(name, [np.isfinite(after).all(), (after != before).any(), np.array_equal(*actions)])
