"""Made-up scans: in a noisy volume, a lesion (label 1) around a brighter core (label 2)."""

import zlib

import torch

SIDE = 12
SCANS = {"north": 20, "south": 15, "east": 10, "west": 15}


def scans(source, count):
    """Images of shape (count, 1, SIDE, SIDE, SIDE) and their labels; the same for one `source`."""
    generator = torch.Generator().manual_seed(zlib.crc32(source.encode()))
    voxels = torch.stack(torch.meshgrid(*[torch.arange(float(SIDE))] * 3, indexing="ij"), dim=-1)
    centres = 3.5 + (SIDE - 8) * torch.rand(count, 1, 1, 1, 3, generator=generator)
    radii = 3.5 + torch.rand(count, 1, 1, 1, generator=generator)
    distances = (voxels - centres).norm(dim=-1) / radii
    labels = (distances < 1).long() + (distances < 0.6).long()
    contrast = 0.9 + 0.2 * torch.rand((), generator=generator)  # Each site has its own scanner.
    images = contrast * labels + 0.3 * torch.randn(labels.shape, generator=generator)
    return images[:, None], labels


def site_data(name):
    return scans(name, SCANS[name])
