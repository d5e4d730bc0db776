import mmap

import torch

from fastrec_kernels.cpu import pages


def test_the_whole_pages_of_a_large_tensor_are_advised(monkeypatch):
    calls = []
    monkeypatch.setattr(pages, "_madvise", lambda start, length, advice: calls.append((start.value, length.value)))
    pages.on_huge_pages(torch.empty(1000))
    tensor = pages.on_huge_pages(torch.empty(2**21)[5:])
    ((start, length),) = calls
    assert start % mmap.PAGESIZE == length % mmap.PAGESIZE == 0
    assert 0 <= start - tensor.data_ptr() < mmap.PAGESIZE
    assert 0 <= tensor.data_ptr() + tensor.nbytes - start - length < mmap.PAGESIZE
