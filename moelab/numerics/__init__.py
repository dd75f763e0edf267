"""What arithmetic does: flawed samplers to study, an audit of anyone's, and real quantisation errors."""

from moelab.numerics.audit_run import audit
from moelab.numerics.example import example_logits
from moelab.numerics.exhibits import EXHIBITS, exhibit
from moelab.numerics.predict import reply_cost, sampled_probs, tail_ratio
from moelab.numerics.quantized_examples import example_quantized_runs, example_weights
from moelab.numerics.tokens import token_errors

__all__ = [
    "EXHIBITS",
    "audit",
    "example_logits",
    "example_quantized_runs",
    "example_weights",
    "exhibit",
    "reply_cost",
    "sampled_probs",
    "tail_ratio",
    "token_errors",
]
