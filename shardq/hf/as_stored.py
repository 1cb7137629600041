"""Models that release 0.1.0 pickled name this function here: never remove it."""

from shardq.hf.load.as_stored import _reread  # noqa: F401
