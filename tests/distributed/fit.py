"""A training script for launchers that start a subprocess. Each rank checks its own reports."""

import sys
from pathlib import Path

from cj_lightning import LabelNoiseMonitor
from tests.callbacks.helpers import FrozenModel, assert_report_matches, make_loader, make_logit_dataset, make_trainer

if __name__ == "__main__":
    root, devices, nodes = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
    monitor, dataset = LabelNoiseMonitor(), make_logit_dataset(501)
    trainer = make_trainer(root, monitor, strategy="ddp", devices=devices, num_nodes=nodes, logger=True)
    trainer.fit(FrozenModel(), make_loader(dataset, shuffle=True), make_loader(dataset))
    for split in ("train", "val"):
        assert_report_matches(monitor.reports[split], dataset)
    monitor.reports["val"].samples.to_csv(Path(root, f"rank-{trainer.global_rank}.csv"))
