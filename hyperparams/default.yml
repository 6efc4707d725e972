# The settings that vanilla_dqn, ddqn, dueling_dqn and dueling_ddqn share, so that comparisons are fair.
# An env takes its own block, or else `atari` for a game and `default` for any other env.

# With no `policy`, the observations decide between MlpPolicy, CnnPolicy and MultiInputPolicy.
default:
  scale_observations: true
  <<: &shared
    callback: sb3_double_dueling.TargetQCallback
    env_wrapper: sb3_double_dueling.zoo.observations.flatten_if_needed
    n_timesteps: 200_000
    policy_kwargs: "dict(net_arch=[128, 128])"
    layer_norm: true
    learning_rate: lin_1e-3
    n_steps: 3
    gamma: 0.99
    batch_size: 64
    buffer_size: 100_000
    learning_starts: 1000
    train_freq: 16
    gradient_steps: 8
    target_update_interval: 100
    exploration_fraction: 0.15
    exploration_final_eps: 0.02

LunarLander-v3: &eight_envs
  <<: *shared
  n_timesteps: 250_000
  n_envs: 8
  train_freq: 2
  # Huber's loss would play down the rare crashes.
  loss: mse
  gamma: 0.995
  buffer_size: 50_000
  exploration_final_eps: 0.01

CartPole-v1:
  <<: *shared
  n_timesteps: 50_000
  target_update_interval: 250

Acrobot-v1:
  <<: *eight_envs
  n_timesteps: 200_000
  learning_rate: lin_2e-3
  gamma: 0.99

MountainCar-v0:
  <<: *eight_envs
  # Its velocity is too small a number for the first layer to notice.
  env_wrapper:
    - gymnasium.wrappers.RescaleObservation: {min_obs: -1, max_obs: 1}
  n_timesteps: 240_000
  learning_rate: lin_2e-3
  gamma: 0.99
  target_update_interval: 250
  exploration_final_eps: 0.03

atari:
  callback: sb3_double_dueling.TargetQCallback
  env_wrapper: sb3_double_dueling.atari.AtariWrapper
  frame_stack: 4
  policy: CnnPolicy
  n_timesteps: 10_000_000
  learning_rate: 1.0e-4
  n_steps: 3
  gamma: 0.99
  batch_size: 32
  buffer_size: 1_000_000
  learning_starts: 20_000
  train_freq: 4
  gradient_steps: 1
  target_update_interval: 8000
  exploration_fraction: 0.1
  exploration_final_eps: 0.01
