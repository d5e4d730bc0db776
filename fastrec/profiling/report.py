"""Everything that a profile found."""

import json
from dataclasses import asdict, dataclass

from fastrec.files import PathLike, atomic_file
from fastrec.profiling import findings
from fastrec.profiling.costs import Costs
from fastrec.profiling.histories import Keying, Lengths, Truncation
from fastrec.profiling.partitions import Partitions
from fastrec.profiling.summary import summary
from fastrec.profiling.trouble import Trouble

FORMAT = 1


@dataclass(frozen=True, repr=False)
class Profile:
    """Shares run from 0 to 1, and a figure that the log cannot give is None. `print` shows the summary."""

    source: str
    synthetic: bool
    description: str
    data_options: list[str]  # what tells `fastrec train` to read the same log
    events: int
    users: int
    rows: int  # the samples: every event, or with labels every row
    rows_drawn: int  # fewer than `rows` where the figures at sample time are estimates
    per_user: Lengths
    at_sample_time: Lengths
    truncation: list[Truncation]
    repeat_rate: float
    by_item: Keying
    by_category: Keying | None
    partitions: Partitions
    trouble: Trouble
    costs: Costs | None

    @property
    def recommendation(self) -> findings.Recommendation:
        return findings.recommend(self)

    def __repr__(self) -> str:
        return summary(self)

    def write_json(self, path: PathLike) -> None:
        figures = {"fastrec_profile": FORMAT, **asdict(self), "recommendation": asdict(self.recommendation)}
        with atomic_file(path) as draft:
            draft.write_text(json.dumps(figures, indent=1, allow_nan=False) + "\n")

    def write_html(self, path: PathLike) -> None:
        """One page that needs no other file, no script and no network."""
        from fastrec.profiling.page import render

        with atomic_file(path) as draft:
            draft.write_text(render(self), encoding="utf-8", errors="replace")
