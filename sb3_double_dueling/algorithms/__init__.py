"""The four ``DQN`` subclasses, and the table that names them."""
