import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")
PRODUCTS = {"T=1": 0, "route": 0, "sample": 0, "exchange": 0, "train": 6}


@pytest.mark.parametrize("capability", [80, 89, 90, 100, 120])
def test_every_kernel_compiles_within_shared_memory(capability):
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, Path(__file__).with_name("compile_for.py"), str(capability)]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Warning" not in done.stderr
    calls = {line["call"]: line["kernels"] for line in map(json.loads, done.stdout.splitlines())}
    for call, kernels in calls.items():
        assert kernels and all(kernel["fits"] for kernel in kernels), call
        assert not any(kernel["races"] for kernel in kernels), call
        products = [k for k in kernels if k["tensor_cores"] and k["asynchronous_loads"]]
        assert len(products) == PRODUCTS.get(call.split()[0], 2), call
        large = call.endswith(
            ("T=4096", "T=4099", "T=600", "mxfp4 T=200", "experts", "transposed", "gpt-oss")
        )
        assert all(kernel["specialized"] == (large and capability == 90) for kernel in products), call
        if call.startswith("fp8"):
            assert all(kernel["fp8"] == (capability >= 89) for kernel in products), call
        if call == "nvfp4 T=32" and capability == 90:  # one shuffle tells a warp its number
            assert all(kernel["moves"] <= 1 for kernel in products), "each thread must load its own words"
        if call.startswith("sample"):
            assert not any(kernel["fused"] for kernel in kernels), "see options_for: a warp could hang"
    for call, few, more in (("T=", 4096, 4099), ("train T=", 4096, 4099), ("exchange T=", 1, 3)):
        assert calls[f"{call}{few}"] == calls[f"{call}{more}"], "a new token count compiled new kernels"
    assert [k["prefetches"] for k in calls["T=80"]] == [False, False, capability >= 90, False, False]
    assert all(k["wide_stores"] for k in calls["exchange T=1"] if k["name"] in ("_send", "_stage", "_pull"))
    assert calls["sample B=32"] == calls["sample B=48"], "a new batch or parameter compiled new kernels"
