"""Train NetVLAD: `python train.py data=folders data.root=DIR output_dir=OUT`."""

from netvlad.cli.main import main

if __name__ == "__main__":
    main("train")
