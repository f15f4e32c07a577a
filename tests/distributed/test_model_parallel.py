"""Sharded parameters, and tensor-parallel ranks that see the same samples."""

import os

import pytest
from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

from cj_lightning import LabelNoiseMonitor
from tests.callbacks.helpers import FrozenModel, assert_report_matches, make_loader, make_logit_dataset, make_trainer
from tests.distributed.ranks import run_on_ranks


class ParallelModel(FrozenModel):
    def configure_model(self):
        mesh = self.device_mesh
        if mesh["tensor_parallel"].size() > 1:
            parallelize_module(self.model, mesh["tensor_parallel"], ColwiseParallel(output_layouts=Replicate()))
        if mesh["data_parallel"].size() > 1:
            fully_shard(self.model, mesh=mesh["data_parallel"])


@pytest.mark.parametrize(("data_parallel", "tensor_parallel"), [(1, 2), (2, 1), (2, 2)])
def test_each_sample_counts_once(data_parallel, tensor_parallel, tmp_path):
    world_size, dataset = data_parallel * tensor_parallel, make_logit_dataset(501)

    def check_rank(rank):
        os.environ["LOCAL_RANK"] = str(rank)
        monitor, strategy = LabelNoiseMonitor(), ModelParallelStrategy(data_parallel, tensor_parallel)
        trainer = make_trainer(
            tmp_path, monitor, devices=world_size, strategy=strategy, plugins=[LightningEnvironment()]
        )
        trainer.fit(ParallelModel(), make_loader(dataset, shuffle=True), make_loader(dataset))
        assert_report_matches(monitor.reports["train"], dataset)
        assert_report_matches(monitor.reports["val"], dataset)

    run_on_ranks(world_size, check_rank)
