"""NetVLAD as the ports run it: Pillow, torchvision, float32, and the layer of the package `patchnetvlad`."""

import torch
import torchvision
from common import DEVICE, GPU, side_by_side
from patchnetvlad.models.netvlad import NetVLAD
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader
from torchvision import transforms

from netvlad.work import CORES


def plain_network(backbone):
    """Weights are random, which does not change the time."""
    if backbone == "vgg16":
        layers, dim = list(torchvision.models.vgg16().features)[:-2], 512
    else:
        layers, dim = list(torchvision.models.resnet18().children())[:-3], 256
    return nn.Sequential(*layers, NetVLAD(64, dim)).to(DEVICE).eval()


class Files(torch.utils.data.Dataset):
    def __init__(self, paths, width, height):
        self.paths = paths
        normalise = transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
        self.transform = transforms.Compose([transforms.Resize((height, width)), transforms.ToTensor(), normalise])

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return self.transform(Image.open(self.paths[index]).convert("RGB"))


def loader(dataset, workers, **options):
    """Workers are forked, the quickest way to start them, although since Python 3.14 that is not the default."""
    context = "fork" if workers else None
    return DataLoader(dataset, num_workers=workers, pin_memory=GPU, multiprocessing_context=context, **options)


@torch.no_grad()
def plain_embed(network, paths, width, height, workers=None):
    workers = CORES * GPU if workers is None else workers
    files = Files(paths, width, height)
    batches = loader(files, workers, batch_size=32 if GPU else 8)
    return torch.cat([network(batch.to(DEVICE, non_blocking=GPU)).cpu() for batch in batches])


def reference_milliseconds():
    """Plain float32 ResNet18 to layer3 on one 240 x 320 image: the yardstick between machines."""
    trunk, images = plain_network("resnet18")[:-1], torch.randn(16, 3, 240, 320, device=DEVICE)
    with torch.no_grad():
        return 1000 * side_by_side(lambda: trunk(images), rounds=5)[0] / 16
