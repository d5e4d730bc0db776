"""Options of `pytest bench`."""

from fastrec.benchmarks import options
from fastrec.benchmarks.cases import select


def pytest_addoption(parser):
    group = parser.getgroup("fastrec")
    group.addoption("--case", action="append", default=[], help="as `fastrec bench` takes them; repeatable")
    group.addoption("--device", default="auto")
    group.addoption("--dtype")
    group.addoption("--shape", action="append", default=[], metavar="NAME=VALUE")
    group.addoption("--tiny", action="store_true", help="rehearse on tiny shapes")
    group.addoption("--compile", action="store_true", help="add the baselines under torch.compile")


def pytest_generate_tests(metafunc):
    given = metafunc.config.option
    setup = options.make_setup(given.device, given.dtype)
    cases = options.reshape(select(given.case, gpu=setup.device.type == "cuda"), given.shape, given.tiny)
    pairs = [(case, setup) for case in cases]
    metafunc.parametrize("prepared", pairs, ids=[case.name for case in cases], indirect=True, scope="module")
