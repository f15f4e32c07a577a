"""Outputs of every task through every interface. After an intended change of the estimate: python -m tests.golden"""

import tempfile
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader, TensorDataset

from cj_lightning import ConfidentJoint, LabelNoiseMonitor, MultilabelConfidentJoint, audit
from tests import tasks
from tests.callbacks.helpers import FrozenModel, make_trainer

GOLDEN_PATH = Path(__file__).parent / "fixtures" / "golden.npz"
TASKS = {
    "multiclass": tasks.make_multiclass_case,
    "binary": tasks.make_binary_case,
    "multilabel": tasks.make_multilabel_case,
    "token": tasks.make_token_case,
    "segmentation": tasks.make_segmentation_case,
}


class ImprovingModel(FrozenModel):
    """Returns its inputs as logits, plus a deterministic perturbation that shrinks with each epoch."""

    def step(self, batch):
        logits = batch[0] + (7 * batch[0]).sin() / (1 + self.current_epoch)
        return {"loss": self.model.weight.sum() * 0, "logits": logits}


def create_metric(case, **options):
    metric_class = MultilabelConfidentJoint if case.task == "multilabel" else ConfidentJoint
    return metric_class(len(case.counts), **options)


def create_loader(case):
    return DataLoader(TensorDataset(case.preds, case.target), batch_size=64)


def run_audit(case):
    return {"report": audit(case.preds, case.target)}


def run_metric(case):
    metric = create_metric(case)
    for batch in create_loader(case):
        metric.update(*batch)
    return {"report": metric.report()}


def run_monitor(case):
    with tempfile.TemporaryDirectory() as directory:
        monitor = LabelNoiseMonitor(verbose=False)
        make_trainer(directory, monitor, max_epochs=3).fit(ImprovingModel(), create_loader(case), create_loader(case))
    return monitor.reports


INTERFACES = {"audit": run_audit, "metric": run_metric, "monitor": run_monitor}


def compute_outputs(task, interface):
    """Arrays by "task/interface/split/name"."""
    outputs = {}
    for split, report in INTERFACES[interface](TASKS[task]()).items():
        arrays = {name: getattr(report, name) for name in ("counts", "calibrated", "thresholds", "noise_rate")}
        arrays["noise_rate_interval"] = report.noise_rate_interval
        for table in ("samples", "classes", "pairs", "passes"):
            columns = getattr(report, table).select_dtypes(["number", "bool"])
            arrays |= {f"{table}.{name}": values for name, values in columns.items()}
        outputs |= {f"{task}/{interface}/{split}/{name}": np.asarray(values) for name, values in arrays.items()}
    return outputs


if __name__ == "__main__":
    torch.set_num_threads(1)
    arrays = {key: array for task in TASKS for name in INTERFACES for key, array in compute_outputs(task, name).items()}
    np.savez_compressed(GOLDEN_PATH, **arrays)
