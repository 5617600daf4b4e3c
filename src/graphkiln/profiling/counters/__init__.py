"""One table of metrics, and the sources of the counters behind them."""
