# The LunarLander study in Saasha Nair's "Double DQN: A variant of DQN" (`--conf-file nair`).
# examples/lunar_lander_study.py repeats it, and docs/lunar-lander-study.md lists what differs.

LunarLander-v3:
  callback: sb3_double_dueling.TargetQCallback
  policy: MlpPolicy
  n_timesteps: 600_000
  policy_kwargs: "dict(net_arch=[400, 300])"
  learning_rate: 1.0e-3
  gamma: 0.99
  loss: mse
  max_grad_norm: null
  batch_size: 64
  buffer_size: 10_000
  # As in the study's code, a time limit counts as a termination, and about 20 random episodes come first.
  replay_buffer_kwargs: "dict(handle_timeout_termination=False)"
  learning_starts: 1900
  train_freq: 1
  gradient_steps: 1
  target_update_interval: 100
  exploration_initial_eps: 1.0
  exploration_final_eps: 0.01
  exploration_decay: 0.995
