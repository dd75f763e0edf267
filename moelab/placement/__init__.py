"""Which rank holds which experts: the table, its score, and the planner."""

from moelab.placement.plan import plan_placement
from moelab.placement.placement import Placement

__all__ = ["Placement", "plan_placement"]
