"""Train NetVLAD and GeM from Python, and compare them: `python examples/train_from_python.py DIR`.

DIR holds images/{train,val,test}/{database,queries}, as `data=folders` reads them.
"""

import sys

import netvlad


def compare(root, **options):
    places = netvlad.read("folders", root=root)
    models = [
        netvlad.train(places, output_dir=f"outputs/{name}", epochs=1, aggregator=name, **options)
        for name in ("netvlad", "gem")
    ]
    return netvlad.evaluate(models, places, baselines=[])


if __name__ == "__main__":
    results = compare(sys.argv[1])
    print(results)
    print(f"NetVLAD leads by {results['netvlad'].recall(1) - results['gem'].recall(1):.1f} points of R@1.")
