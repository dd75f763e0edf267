"""Sampler analysis: flawed samplers to study, what their arithmetic does, and an audit of anyone's."""

from moelab.numerics.audit_report import AuditReport
from moelab.numerics.audit_run import audit
from moelab.numerics.example import example_logits
from moelab.numerics.exhibits import EXHIBITS, exhibit
from moelab.numerics.predict import reply_cost, sampled_probs, tail_ratio

__all__ = [
    "EXHIBITS",
    "AuditReport",
    "audit",
    "example_logits",
    "exhibit",
    "reply_cost",
    "sampled_probs",
    "tail_ratio",
]
