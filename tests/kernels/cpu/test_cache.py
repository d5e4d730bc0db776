import importlib
import sys

import pytest

from fastrec_kernels.cpu import cache
from tests.support.processes import run_python

FILES = {
    "__init__": "",
    "settings": "STEP = 1",
    "unrelated": "def label(): return 'a'",
    "inner": "from fastrec_kernels.cpu.jit import helper\n@helper\ndef base(): return 10",
    "middle": "from fastrec_kernels.cpu.jit import helper\nfrom toy.inner import base\n"
    "@helper\ndef twice(): return 2 * base()",
    "kernel": """
from fastrec_kernels.cpu.jit import jit
from toy.middle import twice
from toy.settings import STEP
from toy.unrelated import label

@jit
def answer(): return twice() + STEP

@jit
def length(spans): return spans[0].high - spans[0].low

def adder(amount):
    @jit
    def add(x): return x + amount
    return add
""",
}


@pytest.fixture
def toy(tmp_path, monkeypatch):
    """A package of kernels, whose files a test can edit."""
    (tmp_path / "toy").mkdir()
    for name, text in FILES.items():
        (tmp_path / "toy" / f"{name}.py").write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr("numba.config.CACHE_DIR", "")
    return tmp_path / "toy"


def fresh_kernels():
    """The module as a new process would import it."""
    for name in [name for name in sys.modules if name.partition(".")[0] == "toy"]:
        del sys.modules[name]
    cache._source_stamp.cache_clear()
    cache._announced.discard("toy")
    return importlib.import_module("toy.kernel")


def answer_and_whether_compiled():
    answer = fresh_kernels().answer
    return answer(), bool(answer.stats.cache_misses)


def test_only_the_first_use_compiles_and_says_so(toy, capsys):
    assert answer_and_whether_compiled() == (21, True)
    assert capsys.readouterr().err == "fastrec: compiling the CPU kernels of toy (first use only)\n"
    assert answer_and_whether_compiled() == (21, False)
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("name", "old", "new", "expected"),
    [("inner", "10", "100", (201, True)), ("settings", "1", "5", (25, True)), ("unrelated", "'a'", "'b'", (21, False))],
)
def test_an_edit_recompiles_what_depends_on_it(toy, name, old, new, expected):
    answer_and_whether_compiled()
    (toy / f"{name}.py").write_text(FILES[name].replace(old, new))
    assert answer_and_whether_compiled() == expected
    assert len(list(toy.glob("__pycache__/*.nbc"))) == 1


def test_a_kernel_outside_the_package_depends_on_the_shared_helpers(toy, monkeypatch):
    answer_and_whether_compiled()
    monkeypatch.setattr("fastrec_kernels.cpu.launch._KERNEL", 99)
    assert answer_and_whether_compiled() == (21, True)


def test_a_damaged_entry_is_compiled_again(toy):
    answer_and_whether_compiled()
    (entry,) = toy.glob("__pycache__/*.nbc")
    entry.write_bytes(entry.read_bytes()[:100])
    assert answer_and_whether_compiled() == (21, True)
    assert answer_and_whether_compiled() == (21, False)


def test_closures_have_entries_of_their_own(toy):
    for compiles in True, False:
        adders = [fresh_kernels().adder(amount) for amount in (1, 2)]
        assert [(add(10), bool(add.stats.cache_misses)) for add in adders] == [(11, compiles), (12, compiles)]


def test_a_named_tuple_whose_fields_changed_places_compiles_again(toy):
    for fields in "low high", "high low":
        (toy / "records.py").write_text(f"from collections import namedtuple\nSpan = namedtuple('Span', '{fields}')")
        assert fresh_kernels().length((importlib.import_module("toy.records").Span(low=2, high=7),)) == 5


def test_another_cpu_has_its_own_entry(toy):
    answer_and_whether_compiled()
    script = "from toy.kernel import answer; print(answer())"
    assert "compiling" in run_python(script, toy.parent, NUMBA_CPU_NAME="generic", NUMBA_CACHE_DIR=None).stderr
    assert "compiling" not in run_python(script, toy.parent, NUMBA_CACHE_DIR=None).stderr


@pytest.mark.skipif(sys.platform != "linux", reason="moves the user's cache folder as Linux does")
@pytest.mark.parametrize("home_is_writable", [True, False])
def test_a_read_only_install(toy, tmp_path, monkeypatch, capsys, home_is_writable):
    (toy / "__pycache__").touch()  # a file in the folder's place stops root too
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home" if home_is_writable else toy / "__pycache__"))
    assert answer_and_whether_compiled() == (21, True)
    assert ("NUMBA_CACHE_DIR" in capsys.readouterr().err) != home_is_writable
    assert answer_and_whether_compiled() == (21, not home_is_writable)
