"""A Fed-BioMed researcher on secagg: one step of a linear model, under each scheme.

It needs running nodes that share a table, tagged "points", with the columns x and y. Only the
call to `install` differs from any other Fed-BioMed experiment.
"""

import torch
from fedbiomed.common.datamanager import DataManager
from fedbiomed.common.dataset import TabularDataset
from fedbiomed.common.training_plans import TorchTrainingPlan
from fedbiomed.researcher.federated_workflows import Experiment
from fedbiomed.researcher.secagg import SecureAggregation, SecureAggregationSchemes

from secagg.integrations.fedbiomed import install


class Line(TorchTrainingPlan):
    def init_dependencies(self):
        return ["from fedbiomed.common.dataset import TabularDataset"]

    def init_model(self):
        model = torch.nn.Linear(1, 1, bias=False)
        torch.nn.init.zeros_(model.weight)
        return model

    def init_optimizer(self):
        return torch.optim.SGD(self.model().parameters(), lr=0.5)

    def training_data(self):
        return DataManager(dataset=TabularDataset(input_columns=["x"], target_columns=["y"]))

    def training_step(self, data, target):
        errors = self.model()(data.float().reshape(-1, 1)) - target.float().reshape(-1, 1)
        return errors.square().mean()


if __name__ == "__main__":
    install()
    for scheme in (SecureAggregationSchemes.LOM, SecureAggregationSchemes.JOYE_LIBERT):
        experiment = Experiment(
            tags=["points"],
            training_plan_class=Line,
            training_args={"epochs": 1, "loader_args": {"batch_size": 1000}},
            round_limit=1,
            secagg=SecureAggregation(scheme=scheme),
        )
        experiment.run()
        slope = experiment.training_plan().model().weight.item()
        print(f"{scheme.name}: slope {slope:.2f}")
