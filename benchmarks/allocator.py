"""What embedding from Python loses by leaving glibc's allocator as it is: `allocator.py MODEL IMAGES`."""

import resource
import subprocess
import sys
import time

WAYS = {"untouched": "No priming", "python": "From Python", "command": "As the commands set it"}
IMAGES = 100


def measure(way, model_file, folder):
    import netvlad.model
    from netvlad.cli.main import _reuse_freed_memory

    if way == "untouched":
        netvlad.model.prime_allocator = lambda: None
    if way == "command":
        _reuse_freed_memory()
    model, paths = netvlad.load(model_file, "cpu"), netvlad.model.as_list(folder)[:IMAGES]
    model.embed(paths[:8])
    faults, start = resource.getrusage(resource.RUSAGE_SELF).ru_minflt, time.process_time()
    model.embed(paths)
    seconds, faults = time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_minflt - faults
    print(
        f"{WAYS[way]}: {1000 * seconds / len(paths):.1f} ms of CPU and {faults / len(paths):.0f} page faults an image"
    )


if __name__ == "__main__":
    if sys.argv[1] in WAYS:
        measure(*sys.argv[1:])
    else:
        for way in WAYS:  # the settings last as long as the process
            subprocess.run([sys.executable, __file__, way, *sys.argv[1:]], check=True)
