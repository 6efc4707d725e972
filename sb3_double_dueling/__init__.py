"""Double and Dueling DQN for Stable-Baselines3."""
