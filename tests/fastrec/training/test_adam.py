import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from fastrec.training.adam import Adam


def test_dense_parameters_follow_torch_adam():
    torch.manual_seed(0)
    model = nn.Linear(5, 3)
    twin = copy.deepcopy(model)
    ours, theirs = Adam(model, 0.05), torch.optim.Adam(twin.parameters(), 0.05)
    for x in torch.randn(6, 4, 5):
        theirs.zero_grad()
        (model(x).square().sum() + twin(x).square().sum()).backward()
        ours.step()
        theirs.step()
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize(
    ("device", "dtype"),
    # float64 takes the GPU's route, on the CPU.
    [("cpu", torch.float32), ("cpu", torch.float64), pytest.param("cuda", torch.float32, marks=pytest.mark.gpu)],
)
@settings(derandomize=True, deadline=None, max_examples=15)
@given(width=st.sampled_from([1, 17, 64]), steps=st.lists(st.lists(st.integers(0, 7), max_size=12), max_size=4))
def test_a_sparse_table_gets_adam_on_the_touched_rows_only(device, dtype, width, steps):
    torch.manual_seed(0)
    table = nn.Embedding(8, width, sparse=True).to(device, dtype)
    optimizer = Adam(table, 0.1)
    expected = table.weight.detach().double().cpu().clone()
    first, second = torch.zeros_like(expected), torch.zeros_like(expected)
    for step, listed in enumerate(steps, start=1):
        ids, slopes = torch.tensor(listed, dtype=torch.int64), torch.rand(len(listed), width) + 0.1
        (table(ids.to(device)) * slopes.to(device)).sum().backward()
        optimizer.step()
        for row in set(listed):
            gradient = slopes[ids == row].sum(0).double()
            first[row], second[row] = 0.9 * first[row] + 0.1 * gradient, 0.999 * second[row] + 0.001 * gradient**2
            expected[row] -= 0.1 * first[row] / (1 - 0.9**step) / ((second[row] / (1 - 0.999**step)).sqrt() + 1e-8)
    torch.testing.assert_close(table.weight.detach().double().cpu(), expected, rtol=1e-5, atol=1e-6)


def test_a_row_shared_between_threads_is_updated_once(monkeypatch):
    monkeypatch.setattr("fastrec_kernels.adam.cpu.task_count", lambda nanoseconds: 4)
    table = nn.Embedding.from_pretrained(torch.zeros(3, 2), freeze=False, sparse=True)
    table(torch.tensor([1] * 9 + [2])).sum().backward()
    Adam(table, 0.5).step()
    torch.testing.assert_close(table.weight.detach(), torch.tensor([[0, 0], [-0.5, -0.5], [-0.5, -0.5]]))
