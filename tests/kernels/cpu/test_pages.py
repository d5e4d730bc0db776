import re
from pathlib import Path

import pytest
import torch

from fastrec_kernels.cpu.pages import on_huge_pages


@pytest.mark.skipif(not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="needs Linux's huge pages")
def test_a_large_tensor_is_advised():
    tensor = on_huge_pages(torch.empty(2**24))
    middle = tensor[2**23 :].data_ptr()
    regions = re.findall(r"^(\w+)-(\w+) .*?^VmFlags:(.*?)$", Path("/proc/self/smaps").read_text(), re.M | re.S)
    (flags,) = (flags for start, end, flags in regions if int(start, 16) <= middle < int(end, 16))
    assert "hg" in flags.split()
