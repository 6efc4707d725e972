# The Space Invaders study of Bai, Chen, Cheng, Lee, Lin and Lin (2019), on four grey frames as in their code
# (`--conf-file bai`). examples/space_invaders_study.py repeats it, and docs/space-invaders-study.md lists what differs.

atari:
  callback: sb3_double_dueling.TargetQCallback
  env_wrapper: sb3_double_dueling.atari.AtariWrapper
  frame_stack: 4
  policy: CnnPolicy
  # The study trained for 12 GPU hours, not for a number of steps.
  n_timesteps: 5_000_000
  # NatureCNN ends in the 512-unit layer, so the dueling variants put linear V and A on it.
  policy_kwargs: >-
    dict(features_extractor_class=__import__('stable_baselines3').common.torch_layers.NatureCNN,
    init_std=0.01, optimizer_class=th.optim.RMSprop)
  learning_rate: 2.5e-4
  gamma: 0.99
  loss: mse
  max_grad_norm: 1
  batch_size: 32
  buffer_size: 100_000
  learning_starts: 10_000
  train_freq: 4
  gradient_steps: 1
  target_update_interval: 5000
  exploration_fraction: 0.2
  exploration_final_eps: 0.1
