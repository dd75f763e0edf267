"""Which rank holds which experts: the table, its score, and the planner."""

from moelab.placement.placement import Placement
from moelab.placement.plan import plan_placement

__all__ = ["Placement", "plan_placement"]
