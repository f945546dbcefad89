"""Mutable buffers, inside a region and outside."""

import copy

import pytest
import torch
from delegate_executorch import DelegatePartitioner
from executorch.exir import ExecutorchBackendConfig
from executorch.exir.passes import MemoryPlanningPass
from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass
from executorch.runtime import Runtime
from torch.export import export
from torch.testing import assert_close


@pytest.fixture
def cached(module):
    def forward(self, x, position):
        self.cache.index_copy_(0, position, self.layer(x))
        return self.cache.tanh().sum(0)

    return module(forward, layer=torch.nn.Linear(4, 4), cache=torch.randn(6, 4))


def follows(run, model):
    model = copy.deepcopy(model)
    for position in (0, 3, 0, 5):
        inputs = torch.randn(1, 4), torch.tensor([position])
        assert_close(run(*inputs), [model(*inputs)])


def test_a_region_holds_its_buffer_and_each_load_starts_afresh(lowered, cached):
    inside = lowered(export(cached, (torch.randn(1, 4), torch.tensor([1]))))
    assert inside.edges == [([torch.float32, torch.int64], [torch.float32])]
    for run in (inside.load(), inside.load()):
        follows(run, cached)


@pytest.mark.parametrize("asked", [True, False], ids=["on request", "as its own op reads it"])
def test_a_buffer_stays_with_executorch(lowered, cached, declining, caplog, asked):
    partitioner = DelegatePartitioner(["xnnpack_like"], own_state=False) if asked else declining("tanh")
    config = ExecutorchBackendConfig(passes=[InitializedMutableBufferPass(["cache"])])
    inside = lowered(export(cached, (torch.randn(1, 4), torch.tensor([1]))), partitioner, config=config)
    assert "the buffer b_cache stays with ExecuTorch" in caplog.text
    assert "unless you add InitializedMutableBufferPass" in caplog.text
    follows(inside.load(), cached)


def test_a_write_that_executorch_drops_is_told_of_and_the_way_out_works(lowered, module, caplog):
    def shifting(new_value):
        def forward(self, x):
            y = x + self.older + self.newer
            self.older.copy_(new_value(self.newer))
            self.newer.add_(x)
            return y

        return module(forward, older=torch.ones(3), newer=torch.full((3,), 2.0))

    lowered(export(shifting(lambda b: b), (torch.ones(3),)))
    assert "drops the copy of the buffer b_newer into b_older" in caplog.text
    caplog.clear()
    run = lowered(export(model := shifting(lambda b: b * 1), (torch.ones(3),))).load()
    assert not [record for record in caplog.records if record.name == "delegate_executorch"]
    for x in torch.randn(3, 3):
        assert_close(run(x), [model(x)])


def test_methods_can_share_a_buffer(lowered, module):
    def add(self, x):
        self.total.add_(x)
        return x * 2

    total, x = torch.zeros(3), torch.randn(3)
    models = {"add": module(add, total=total), "read": module(lambda self, x: self.total * x, total=total)}
    sharing = ExecutorchBackendConfig(
        memory_planning_pass=MemoryPlanningPass(share_mutable_buffers=True), emit_mutable_buffer_names=True
    )
    inside = lowered({name: export(model, (x,)) for name, model in models.items()}, config=sharing)
    assert inside.edges[0][0] == [torch.float32] * 2
    program = Runtime.get().load_program(inside.file)
    methods = {name: program.load_method(name) for name in models}
    (before,) = (y.clone() for y in methods["read"].execute([torch.ones(3)]))
    methods["add"].execute([x])
    assert_close(methods["read"].execute([torch.ones(3)])[0], before + x)


def test_a_model_changes_its_input(lowered, module):
    model, x = module(lambda self, x: x.mul_(2).tanh()), torch.randn(3)
    inside = lowered(export(model, (x.clone(),)))
    assert len(inside.regions) == 1
    assert_close(inside.load()(x.clone()), [x * 2, (x * 2).tanh()])
