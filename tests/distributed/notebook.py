"""Forks ranks from a parent that has used OpenMP threads. The model uses none, as on a GPU."""

import sys
from pathlib import Path

import torch

from cj_lightning import ConfidentJoint, LabelNoiseMonitor
from tests.callbacks.helpers import (
    PassThroughModel,
    assert_report_matches,
    make_loader,
    make_logit_dataset,
    make_trainer,
)


class ModelWithMetric(PassThroughModel):
    def on_validation_start(self):
        self.joint = ConfidentJoint(100)

    def validation_step(self, batch, batch_idx):
        assert torch.get_num_threads() == 2
        (self.joint.update if batch_idx else self.joint)(*batch)
        return self.step(batch)

    def on_validation_epoch_end(self):
        assert self.joint.compute().sum().round() == self.joint.report().num_samples


if __name__ == "__main__":
    torch.set_num_threads(2)
    root, monitor, dataset = sys.argv[1], LabelNoiseMonitor(), make_logit_dataset(20_000, class_count=100)
    options = {"strategy": "ddp_notebook", "devices": 1, "logger": True, "enable_checkpointing": True}
    first = make_trainer(root, monitor, max_epochs=1, **options)
    first.fit(ModelWithMetric(), make_loader(dataset, 100), make_loader(dataset, 100))
    second = make_trainer(root, monitor, **options)
    second.fit(
        ModelWithMetric(),
        make_loader(dataset, 100),
        make_loader(dataset, 100),
        ckpt_path=first.checkpoint_callback.best_model_path,
    )
    assert_report_matches(monitor.reports["val"], dataset)
    Path(root, "pass_count.txt").write_text(str(len(monitor.reports["val"].passes)))
