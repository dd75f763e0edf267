"""Statistics of a `RoutingTrace`. Each result prints as a table, and has `to_dict` and `to_pandas`.

Load is counted in (token, expert) pairs. "No expert" is not load, and a repeated id counts each time.
"""

from moelab.traces.stats.neighbours import repetition
from moelab.traces.stats.steps import balance, drops, load
from moelab.traces.stats.tokens import coactivation, specialization
from moelab.traces.stats.totals import dead_experts, entropy

__all__ = [
    "balance",
    "coactivation",
    "dead_experts",
    "drops",
    "entropy",
    "load",
    "repetition",
    "specialization",
]
