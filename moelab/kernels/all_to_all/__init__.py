"""The one-sided all-to-all. Each phase has a reference of the same name in `reference/all_to_all.py`.

A launch serves every rank that the process holds, and reaches a rank's workspace through a table of
addresses. So virtual ranks and real ones run the same kernels.
"""

from moelab.kernels.all_to_all.combine import pull, stage
from moelab.kernels.all_to_all.dispatch import clear_unused, send, take_slots
from moelab.kernels.all_to_all.flags import meet, wait_if_combine_moved

__all__ = ["clear_unused", "meet", "pull", "send", "stage", "take_slots", "wait_if_combine_moved"]
