# The settings that vanilla_dqn, ddqn, dueling_dqn and dueling_ddqn share, so that comparisons are fair.
# An env takes its own block, or else `atari` or `minatar` for one of their games, or else `default`.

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

# The recipe of hour.yml, with more steps and a larger replay. docs/atari.md says how it was chosen.
atari:
  callback: sb3_double_dueling.TargetQCallback
  env_wrapper: sb3_double_dueling.atari.AtariWrapper
  vec_env_wrapper: sb3_double_dueling.atari.NativeAtari
  frame_stack: 4
  n_envs: 16
  policy: CnnPolicy
  n_timesteps: 10_000_000
  policy_kwargs: >-
    dict(features_extractor_class=SlimCNN,
    optimizer_class=th.optim.AdamW, optimizer_kwargs=dict(eps=1.5e-4, weight_decay=0.1))
  layer_norm: true
  learning_rate: lin_1e-3
  n_steps: 3
  gamma: 0.997
  munchausen: true
  prioritized_replay: true
  prioritized_replay_alpha: 0.5
  batch_size: 64
  buffer_size: 1_000_000
  learning_starts: 10_000
  train_freq: 1
  gradient_steps: 1
  target_update_interval: 2000
  exploration_fraction: 0.01
  exploration_final_eps: 0.01

# MinAtar's steps cost little, so it pays to take many of them for each update.
minatar:
  callback: sb3_double_dueling.TargetQCallback
  n_envs: 32
  policy: CnnPolicy
  n_timesteps: 3_000_000
  policy_kwargs: >-
    dict(features_extractor_class=SlimCNN, features_extractor_kwargs=dict(convolutions=[(16, 3, 1)], features_dim=128),
    optimizer_class=th.optim.AdamW, optimizer_kwargs=dict(eps=1.5e-4, weight_decay=0.1))
  layer_norm: true
  learning_rate: lin_1e-3
  n_steps: 3
  gamma: 0.99
  munchausen: true
  batch_size: 64
  buffer_size: 200_000
  learning_starts: 5000
  train_freq: 1
  gradient_steps: 1
  target_update_interval: 2000
  exploration_fraction: 0.03
  exploration_final_eps: 0.01
