"""Random crops, perspective, colour and night, for a batch of images on any device.

A view follows from a few numbers that the host draws, so it is the same in any batch and on any rank.
No image is mirrored: a mirrored street is another street.
"""

from typing import NamedTuple

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from netvlad.training.settings import AugmentSettings

LUMA = np.array([0.299, 0.587, 0.114])  # the weights of red, green and blue in grey (ITU-R BT.601)
CORNERS = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]], np.float32)  # of an image, as grid_sample counts
LIGHT_GRID = 4  # a night's lighting varies between this many points along each side
LAMP_COLOUR = np.array([1.0, 0.8, 0.55])  # of sodium street lamps

# With augment.colour=1, brightness, contrast and gamma are scaled by up to exp(±these), and each channel by exp(±TINT).
TONE_JITTER = np.array([0.35, 0.25, 0.35])
TINT = 0.15
MID_GREY = 0.4  # the level that a change of contrast leaves as it is


class View(NamedTuple):
    """How one image is changed. Stacked, each field has a leading B."""

    homography: np.ndarray  # (3, 3) from a point of the view to its source in the image
    colours: np.ndarray  # (3, 3) mixes the channels
    tone: np.ndarray  # (3,) gamma, the offset that lowers or raises contrast, and how far the sky is blacked out
    light: np.ndarray  # (LIGHT_GRID, LIGHT_GRID) gains


def draw_view(settings: AugmentSettings, random: np.random.Generator) -> View:
    """Draw the random parameters of one augmented view, for `render`."""
    side = 1 - settings.crop * random.random()
    corners = CORNERS * side + (1 - side) * random.uniform(-1, 1, 2)
    corners -= CORNERS * side * settings.perspective * random.random((4, 2))  # inwards, so no border shows
    homography = cv2.getPerspectiveTransform(CORNERS, corners.astype(np.float32))

    brightness, contrast, gamma = np.exp(settings.colour * random.uniform(-1, 1, 3) * TONE_JITTER)
    saturation = max(1 + settings.colour * random.uniform(-1.3, 0.5), 0)  # now and then, grey
    gains = brightness * np.exp(settings.colour * random.uniform(-TINT, TINT, 3))

    light = np.ones((LIGHT_GRID, LIGHT_GRID))
    dark_sky = 0.0
    if random.random() < settings.night:  # darker, with a black sky and uneven, yellow light
        gamma = gamma * random.uniform(1, 1.8)
        dark_sky = random.uniform(0.7, 1)
        gains = gains * LAMP_COLOUR ** random.random()
        light = np.exp(random.uniform(-1.2, 1, light.shape))
    mixing = saturation * np.eye(3) + (1 - saturation) * LUMA
    tone = np.array([gamma, MID_GREY * (1 - contrast), dark_sky])
    return View(homography, contrast * gains[:, None] * mixing, tone, light)


def render(pixels: Tensor, homography: Tensor, colours: Tensor, tone: Tensor, light: Tensor) -> Tensor:
    """Apply B views to uint8 pixels (B, H, W, 3), and return pixels of the same shape and type.

    The other arguments are the fields of `View`, stacked, in float32 and on the device of `pixels`.
    """
    count, height, width, _ = pixels.shape
    with torch.autocast(pixels.device.type, enabled=False):
        ys, xs = ((2 * torch.arange(side, device=pixels.device) + 1) / side - 1 for side in (height, width))
        points = torch.stack([xs.repeat(height), ys.repeat_interleave(width), xs.new_ones(height * width)])
        sources = homography @ points
        grid = (sources[:, :2] / sources[:, 2:]).mT.reshape(count, height, width, 2)
        x = pixels.permute(0, 3, 1, 2).contiguous() / 255
        x = F.grid_sample(x, grid, padding_mode="border", align_corners=False)

        gamma, offset, dark_sky = tone.T[..., None, None, None]
        # By day the sky is the brightest thing towards the top of a photo, and at night the darkest.
        is_bright = (5 * x[:, 2:] - 2.75).clamp_(0, 1)
        is_high = (0.5 - 2 * ys[:, None]).clamp_(0, 1)
        lighting = F.interpolate(light[:, None], (height, width), mode="bilinear", align_corners=True)
        x = x.clamp_min_(1e-4).log_().mul_(gamma).exp_()  # x ** gamma, in place
        x = x.mul_(lighting * (1 - dark_sky * is_bright * is_high))
        x = (colours @ x.flatten(2)).view_as(x).add_(offset)
        return x.mul_(255).round_().clamp_(0, 255).to(torch.uint8).permute(0, 2, 3, 1).contiguous()
