"""Expected values for quantised checkpoints. See cases.py and make.py."""
