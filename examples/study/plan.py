"""The study's training plan. The server and every site have this file."""

import torch
from torch import nn
from torch.utils.data import TensorDataset

from secagg.training import TrainingPlan


class Segmenter(TrainingPlan):
    output_kind = "logits"

    def init_model(self):
        return nn.Sequential(nn.Conv3d(1, 12, 3, padding=1), nn.Tanh(), nn.Conv3d(12, 3, 1))

    def init_optimizer(self):
        return torch.optim.SGD(self.model.parameters(), lr=0.2, momentum=0.8)

    def training_data(self, data):
        return TensorDataset(*data)

    def training_step(self, batch):
        images, labels = batch
        rare_first = torch.tensor([1.0, 2.0, 4.0], device=images.device)
        return nn.functional.cross_entropy(self.model(images), labels, weight=rare_first)

    def write_prediction(self, subject, data, folder):
        import nibabel

        labels = self.model(data[None]).argmax(1)[0].to(torch.uint8)
        image = nibabel.Nifti1Image(labels.numpy(), affine=torch.eye(4).numpy())
        nibabel.save(image, folder / f"{subject}.nii.gz")
