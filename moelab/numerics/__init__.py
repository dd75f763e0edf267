"""Sampler analysis: flawed samplers to study, what their arithmetic does, and an audit of anyone's."""

from moelab.numerics.example import example_logits
from moelab.numerics.exhibits import EXHIBITS, exhibit
from moelab.numerics.predict import reply_cost, sampled_probs, tail_ratio

__all__ = ["EXHIBITS", "example_logits", "exhibit", "reply_cost", "sampled_probs", "tail_ratio"]
