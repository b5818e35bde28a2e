"""The only code that knows Hydra or parses arguments. Heavy imports wait until the arguments are known good."""
