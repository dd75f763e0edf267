import sys
from unittest import mock

import pytest
import torch

import moelab
from moelab.bench import samplers, sampling
from moelab.bench.logits import FILTERS, Filter


@pytest.mark.parametrize(
    ("sampler", "settings"),
    [
        *[(samplers.torch_race, (0.8, top_k, top_p)) for top_k in (0, 4) for top_p in (1.0, 0.75)],
        (samplers.ours, (0.8, 4, 0.75)),
        (samplers.ours_unseeded, (0.8, 4, 0.75)),
        (samplers.torch_multinomial, (1.0, 0, 1.0)),
        (samplers.textbook_gumbel, (1.0, 0, 1.0)),
    ],
)
def test_the_contenders_draw_from_the_same_distribution(sampler, settings, device):
    row = torch.tensor([[0.5, 2.0, -1.0, 1.5, 0.0, 1.0]], device=device)
    named = dict(zip(("temperature", "top_k", "top_p"), settings, strict=True))
    want = moelab.sampling_probs(row, **named, backend="reference")[0]
    got = sampler(row.repeat(10_000, 1), *settings, 3).bincount(minlength=6) / 10_000
    assert ((got - want).abs() <= 4.5 * (want * (1 - want) / 10_000).sqrt()).all()


@pytest.mark.parametrize(("token", "joint", "right"), [(1, False, False), (1, True, True), (2, True, False)])
def test_a_joint_sampler_is_held_to_each_filter_alone(token, joint, right):
    """Token 0 has 0.4 of the row, and 0.57 of the top two."""

    def sampler(*unused):
        return torch.tensor([token])

    sampler.joint, logits = joint, 0.8 * torch.tensor([[0.4, 0.3, 0.2, 0.1]]).log()
    entry = sampling.race({"peer": sampler}, logits, Filter(2, 0.5), [3], lambda run: 1.0)["peer"]
    assert ("us" in entry) == right and entry.get("joint", False) == joint


def test_flashinfer_is_called_with_the_filters_and_a_fixed_seed(monkeypatch):
    api, logits, stream = mock.Mock(), mock.MagicMock(), {"seed": 7, "offset": 0}
    monkeypatch.setitem(sys.modules, "flashinfer.sampling", api)
    probs, softmax = api.softmax.return_value, mock.call.softmax(logits, 0.8)
    for name in ("none", "k50", "p0.9", "k50-p0.9"):
        samplers.flashinfer_cdf(logits, 0.8, *FILTERS[name], 7)()
        gumbel = samplers.flashinfer_gumbel(logits, 0.8, *FILTERS[name], 7)
        assert (gumbel is NotImplemented) == (name != "none")
        if name == "none":
            gumbel()
    assert api.method_calls == [
        softmax,
        mock.call.sampling_from_probs(probs, **stream),
        mock.call.sampling_from_logits(logits, **stream),
        softmax,
        mock.call.top_k_sampling_from_probs(probs, 50, **stream),
        softmax,
        mock.call.top_p_sampling_from_probs(probs, 0.9, **stream),
        mock.call.top_k_top_p_sampling_from_logits(logits / 0.8, 50, 0.9, **stream),
    ]


def test_flashinfer_takes_part_where_it_is_installed_beside_a_gpu(tmp_path, monkeypatch):
    folder = tmp_path / "flashinfer_python-9.9.dist-info"
    folder.mkdir()
    (folder / "METADATA").write_text("Name: flashinfer-python\nVersion: 9.9\n")
    monkeypatch.syspath_prepend(tmp_path)
    for kind, version in (("cuda", "9.9"), ("cpu", None)):
        assert samplers.flashinfer_version(torch.device(kind)) == version
        for entrants in (samplers.timed, samplers.counted):
            assert ("flashinfer-gumbel" in entrants(torch.device(kind))) == (kind == "cuda")
