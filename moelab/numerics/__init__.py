"""Sampler analysis: flawed samplers to study, what their arithmetic does, and an audit of anyone's."""

from moelab.numerics.exhibits import EXHIBITS, exhibit

__all__ = ["EXHIBITS", "exhibit"]
