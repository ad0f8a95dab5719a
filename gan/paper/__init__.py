"""The tables of the paper: its figures, the runs behind them, and the report."""
