"""From Python functions to computations: the decorators and the tracer behind them."""
