"""`check_setup`: the real step, run a few times, for what no trace can show."""
