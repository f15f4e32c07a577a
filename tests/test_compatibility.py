"""One test for each private name of torch, Lightning and torchmetrics that the package uses."""

import pytest
import torch
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from lightning.pytorch.utilities import CombinedLoader
from lightning.pytorch.utilities.compile import from_compiled
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp._common_utils import FSDP_WRAPPED_MODULE
from torch.utils.data import DataLoader, DistributedSampler, SequentialSampler
from torchmetrics import SumMetric

from cj_lightning.utilities import compatibility
from tests.callbacks.helpers import FrozenModel, make_logit_dataset, make_trainer


def test_has_compiled_steps():
    assert not compatibility.has_compiled_steps(FrozenModel())
    assert compatibility.has_compiled_steps(from_compiled(torch.compile(FrozenModel(), backend="eager")))


def test_call_method_is_compiled_only_in_compiled_modules():
    def is_compiled(module):
        return compatibility.is_compiled_function(getattr(module, compatibility.get_call_method_name(module)))

    module = nn.Linear(2, 2)
    assert is_compiled(torch.compile(module, backend="eager")) and not is_compiled(module)
    module.compile(backend="eager")
    assert is_compiled(module)


def test_is_wrapper_attribute():
    wrappers = [torch.compile(nn.Linear(2, 2), backend="eager"), checkpoint_wrapper(nn.Linear(2, 2))]
    names = [name for wrapper in wrappers for name, _ in wrapper.named_children()]
    assert all(map(compatibility.is_wrapper_attribute, [*names, FSDP_WRAPPED_MODULE]))


def test_is_loss_module():
    assert compatibility.is_loss_module(nn.CrossEntropyLoss()) and not compatibility.is_loss_module(nn.Softmax())


def test_function_modes_can_be_replaced():
    with torch.device("meta"):
        modes = compatibility.get_function_modes()
        compatibility.set_function_modes([])
        assert torch.zeros(1).is_cpu
        compatibility.set_function_modes(modes)
        assert torch.zeros(1).is_meta


@pytest.mark.parametrize("method_name", ["__iter__", "_get_iterator", "__len__"])
def test_has_custom_iterator(method_name):
    loader = type("CustomLoader", (DataLoader,), {method_name: lambda self: None})(range(3))
    assert compatibility.has_custom_iterator(loader) == (method_name != "__len__")


class KeyObserver:
    def __init__(self, loader, has_running_workers):
        self.collate_fn, self.has_running_workers = sum, has_running_workers
        self.start_iteration()

    def start_iteration(self):
        self.keys = []

    def add_keys(self, keys):
        self.keys.append(keys)

    def finish_batch(self, data):
        self.latest = self.keys.pop(0), self.has_running_workers
        return data


@pytest.mark.parametrize(("worker_count", "is_started"), [(0, False), (1, False), (1, True)])
def test_observe_iterators(worker_count, is_started, tmp_path):
    options = {"persistent_workers": True, "multiprocessing_context": "fork"} if worker_count else {}
    loader, observed = DataLoader([10, 11, 12], 2, num_workers=worker_count, **options), []

    class Model(FrozenModel):
        def test_step(self, batch, batch_idx):
            [part] = compatibility.split_combined_batch(self.trainer, batch)
            observed.append((int(part.sum() if is_started else part), *compatibility.get_batch_observations(trainer)))

    if is_started:
        next(iter(loader))
    trainer = make_trainer(tmp_path)
    compatibility.observe_iterators(trainer, "test", KeyObserver)
    trainer.test(Model(), CombinedLoader({"only": loader}), verbose=False)
    assert observed == [(21, ([0, 1], is_started)), (12, ([2], is_started))]
    compatibility.observe_iterators(trainer, "test", None)
    assert "setup_data" not in vars(trainer.test_loop)


def test_is_padding_sampler():
    sampler = SequentialSampler(range(3))
    for sampler_type in (DistributedSampler, DistributedSamplerWrapper):
        padded_sampler = sampler_type(sampler, num_replicas=2, rank=1)
        assert compatibility.is_padding_sampler(padded_sampler) and len(list(padded_sampler)) == 2
    assert not compatibility.is_padding_sampler(sampler)


def test_get_batch_loaders(tmp_path):
    loaders, observed = [DataLoader(make_logit_dataset(8, seed), 8) for seed in (0, 1)], []

    class Model(FrozenModel):
        def training_step(self, batch, batch_idx, dataloader_idx=0):
            observed.append(compatibility.get_batch_loaders(self.trainer, dataloader_idx))
            return self.model.weight.sum()

        validation_step = training_step

    make_trainer(tmp_path, max_epochs=1).fit(Model(), CombinedLoader(loaders), loaders)
    validation = [loaders[:1], loaders[1:]]
    assert observed == [*validation, loaders, *validation]


def test_is_metric_synced():
    metric = SumMetric(distributed_available_fn=lambda: True, dist_sync_fn=lambda tensor, group: [tensor])
    with metric.sync_context(metric.dist_sync_fn):
        assert compatibility.is_metric_synced(metric)
    assert not compatibility.is_metric_synced(metric)


def test_mark_metric_updated():
    compatibility.mark_metric_updated(metric := SumMetric())
    assert metric.update_called


def test_get_logger_step_counts_batches_of_a_step_once(tmp_path):
    trainer = make_trainer(tmp_path, max_epochs=1, accumulate_grad_batches=2)
    trainer.fit(FrozenModel(), DataLoader(make_logit_dataset(48), 8))
    assert [compatibility.get_logger_step(trainer, is_epoch_end=each) for each in (False, True)] == [3, 2]


def test_set_forward_cache_is_logged_as_step_value(tmp_path):
    class Model(FrozenModel):
        def __init__(self):
            super().__init__()
            self.total = SumMetric()

        def training_step(self, batch, batch_idx):
            compatibility.set_forward_cache(self.total, torch.tensor(7.0))
            self.log("total", self.total)
            return self.model.weight.sum()

    trainer = make_trainer(tmp_path, max_epochs=1)
    trainer.fit(Model(), DataLoader(make_logit_dataset(8), 8))
    assert trainer.callback_metrics["total"] == 7
