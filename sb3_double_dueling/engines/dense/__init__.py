"""The dense engine. Only `engine` and `network` can be imported without loading Numba."""
