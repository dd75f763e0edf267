"""Adapters that let `moelab.bench` and `moelab.testing` run other projects' kernels. See README.md."""
