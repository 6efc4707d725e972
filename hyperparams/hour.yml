# Atari within an hour of one CPU core (`--conf-file hour`). It is the same for every game and all four variants.
# It is the `atari` block of default.yml with fewer steps, and docs/atari.md says how it was chosen.

atari:
  callback: sb3_double_dueling.TargetQCallback
  env_wrapper: sb3_double_dueling.atari.AtariWrapper
  vec_env_wrapper: sb3_double_dueling.atari.NativeAtari
  frame_stack: 4
  n_envs: 16
  policy: CnnPolicy
  n_timesteps: 2_200_000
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
  buffer_size: 500_000
  learning_starts: 10_000
  train_freq: 1
  gradient_steps: 1
  target_update_interval: 2000
  exploration_fraction: 0.04
  exploration_final_eps: 0.01
