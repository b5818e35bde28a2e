"""Compare a model with the baselines: `python eval.py model=FILE data=folders data.root=DIR`."""

from netvlad.cli.main import main

if __name__ == "__main__":
    main("eval")
