"""Event logs: reading, storing, and building batches of histories that never see the future."""

from fastrec.data.columns import Columns
from fastrec.data.events.batches import KeyVectors, PaddedKeyVectors, Samples
from fastrec.data.events.clock import DAY
from fastrec.data.events.errors import LogError
from fastrec.data.events.log import EventLog
from fastrec.data.events.sample_reader import read_samples
from fastrec.data.events.synthetic import synthetic_log
from fastrec.data.events.vocabulary import Vocabulary

__all__ = [
    "DAY",
    "Columns",
    "EventLog",
    "KeyVectors",
    "LogError",
    "PaddedKeyVectors",
    "Samples",
    "Vocabulary",
    "read_samples",
    "synthetic_log",
]
