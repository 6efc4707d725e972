# Atari with the network, batches and pace of updates of the DQN papers (`--conf-file nature`), and 3-step returns.
# The `atari` block of plain.yml is the same with one-step returns.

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
