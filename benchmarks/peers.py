"""TorchRL and Tianshou, at end_to_end.py's settings. Each entry is a function that trains for so many steps."""

import gymnasium as gym
import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from tianshou import algorithm as tianshou_algorithms
from tianshou import data as tianshou_data
from tianshou.algorithm.modelfree.dqn import DiscreteQLearningPolicy
from tianshou.algorithm.modelfree.reinforce import DiscreteActorPolicy
from tianshou.algorithm.optim import AdamOptimizerFactory
from tianshou.env import DummyVectorEnv
from tianshou.utils.net.common import Net
from tianshou.utils.net.discrete import DiscreteActor, DiscreteCritic
from tianshou.utils.torch_utils import policy_within_training_step
from torch import nn
from torchrl import collectors, data, envs, modules, objectives


def dqn(env_id):
    return {"TorchRL, compiled": torchrl_dqn(env_id), "Tianshou": tianshou_dqn(env_id)}


def ppo(env_id):
    return {"TorchRL, compiled": torchrl_ppo(env_id), "Tianshou": tianshou_ppo(env_id)}


def compiled_update(loss_module, lr, max_grad_norm):
    optimizer = torch.optim.Adam(loss_module.parameters(), lr)

    def update(batch):
        loss = sum(value for name, value in loss_module(batch).items() if name.startswith("loss"))
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(loss_module.parameters(), max_grad_norm)
        optimizer.step()

    return torch.compile(update)


def torchrl_dqn(env_id):
    env = envs.GymEnv(env_id, categorical_action_encoding=True)
    network = modules.QValueActor(
        modules.MLP(4, 2, num_cells=[256, 256], activation_class=nn.ReLU), spec=env.action_spec
    )
    policy = TensorDictSequential(network, modules.EGreedyModule(env.action_spec, eps_init=0.05, eps_end=0.05))
    batches = iter(collectors.Collector(env, policy, frames_per_batch=4, compile_policy=True))
    replay = data.ReplayBuffer(storage=data.LazyTensorStorage(100_000), batch_size=64)
    loss = objectives.DQNLoss(network, loss_function="smooth_l1", action_space=env.action_spec)
    loss.make_value_estimator(gamma=0.99)
    update, target = compiled_update(loss, 1e-3, 10.0), objectives.HardUpdate(loss, value_network_update_interval=100)

    def learn(steps):
        for _ in range(steps // 4):
            replay.extend(next(batches))
            if len(replay) > 1000:
                update(replay.sample())
                target.step()

    return learn


def torchrl_ppo(env_id):
    def network(outputs, key):
        return TensorDictModule(modules.MLP(4, outputs, num_cells=[64, 64]), ["observation"], [key])

    vector = gym.make_vec(env_id, 8, "sync", {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP})
    env = envs.GymWrapper(vector, categorical_action_encoding=True)
    options = {"distribution_class": torch.distributions.Categorical, "return_log_prob": True}
    actor = modules.ProbabilisticActor(network(2, "logits"), ["logits"], **options)
    critic = network(1, "state_value")
    batches = iter(collectors.Collector(env, actor, frames_per_batch=1024, compile_policy=True))
    advantages = objectives.value.GAE(gamma=0.99, lmbda=0.95, value_network=critic)
    options = {"entropy_bonus": False, "critic_coeff": 0.5, "loss_critic_type": "l2", "normalize_advantage": True}
    update = compiled_update(objectives.ClipPPOLoss(actor, critic, **options), 3e-4, 0.5)

    def learn(steps):
        for _ in range(steps // 1024):
            with torch.no_grad():
                rollout = advantages(next(batches)).reshape(-1)
            for _ in range(4):
                for rows in torch.randperm(1024).split(128):
                    update(rollout[rows])

    return learn


def tianshou_collector(algorithm, env_id, count, capacity):
    vector = DummyVectorEnv([lambda: gym.make(env_id)] * count)
    buffer = tianshou_data.VectorReplayBuffer(capacity, count)
    collector = tianshou_data.Collector(algorithm, vector, buffer, exploration_noise=True)
    collector.reset()
    return collector, buffer


def tianshou_dqn(env_id):
    network = Net(state_shape=4, action_shape=2, hidden_sizes=(256, 256))
    policy = DiscreteQLearningPolicy(model=network, action_space=gym.spaces.Discrete(2), eps_training=0.05)
    settings = {"target_update_freq": 100, "is_double": False, "huber_loss_delta": 1.0}
    algorithm = tianshou_algorithms.DQN(policy=policy, optim=AdamOptimizerFactory(lr=1e-3), **settings)
    collector, buffer = tianshou_collector(algorithm, env_id, 1, 100_000)

    def learn(steps):
        with policy_within_training_step(policy):
            for _ in range(steps // 4):
                collector.collect(n_step=4)
                if len(buffer) > 1000:
                    algorithm.update(buffer, 64)

    return learn


def tianshou_ppo(env_id):
    def body():
        return Net(state_shape=4, hidden_sizes=(64, 64), activation=nn.Tanh)

    actor = DiscreteActor(preprocess_net=body(), action_shape=2, softmax_output=False)
    policy = DiscreteActorPolicy(actor=actor, action_space=gym.spaces.Discrete(2))
    settings = {"optim": AdamOptimizerFactory(lr=3e-4), "ent_coef": 0.0, "max_grad_norm": 0.5, "max_batchsize": 1024}
    algorithm = tianshou_algorithms.PPO(policy=policy, critic=DiscreteCritic(preprocess_net=body()), **settings)
    collector, buffer = tianshou_collector(algorithm, env_id, 8, 1024)

    def learn(steps):
        with policy_within_training_step(policy):
            for _ in range(steps // 1024):
                collector.collect(n_step=1024)
                algorithm.update(buffer, 128, 4)
                collector.reset_buffer(keep_statistics=True)

    return learn
