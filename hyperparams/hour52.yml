# The `hour` settings of version 0.1.0, on 52x52 frames (`--conf-file hour52`). docs/results.md compares the two.

atari:
  callback: sb3_double_dueling.TargetQCallback
  env_wrapper:
    # An update costs a quarter of one on 84x84 frames. The three convolutions fit 52 pixels with none left over.
    - sb3_double_dueling.atari.AtariWrapper:
        screen_size: 52
  vec_env_wrapper: sb3_double_dueling.atari.NativeAtari
  frame_stack: 4
  n_envs: 16
  policy: CnnPolicy
  n_timesteps: 2_400_000
  policy_kwargs: >-
    dict(features_extractor_kwargs=dict(features_dim=256),
    optimizer_class=th.optim.AdamW, optimizer_kwargs=dict(eps=1.5e-4, weight_decay=0.1))
  layer_norm: true
  pixel_norm: false
  learning_rate: lin_5e-4
  n_steps: 3
  gamma: 0.99
  prioritized_replay: true
  prioritized_replay_alpha: 0.5
  batch_size: 64
  buffer_size: 500_000
  learning_starts: 10_000
  train_freq: 1
  gradient_steps: 2
  target_update_interval: 2000
  exploration_fraction: 0.04
  exploration_final_eps: 0.01
