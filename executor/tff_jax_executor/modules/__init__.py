"""Ways to run one stored StableHLO module inside JAX."""
