import pytest
import torch

from moelab.traces.display import expert_colors

style = pytest.importorskip("moelab.plots.style")
to_rgba_array = pytest.importorskip("matplotlib.colors").to_rgba_array


def linear(colors):
    rgb = torch.tensor(to_rgba_array(colors)[:, :3]).float()
    return torch.where(rgb <= 0.04045, rgb / 12.92, ((rgb + 0.055) / 1.055) ** 2.4)


def oklab(colors):
    cones = torch.tensor([[0.4122, 0.5363, 0.0514], [0.2119, 0.6807, 0.1074], [0.0883, 0.2817, 0.6300]])
    axes = torch.tensor([[0.2105, 0.7936, -0.0041], [1.9780, -2.4286, 0.4506], [0.0259, 0.7828, -0.8087]])
    return (linear(colors) @ cones.T) ** (1 / 3) @ axes.T


@pytest.mark.parametrize(("experts", "least"), [(8, 0.14), (32, 0.095), (64, 0.065)])
def test_expert_colours_are_far_apart(experts, least):
    """About 0.02 in Oklab is just noticeable."""
    colors = expert_colors(experts)
    assert torch.pdist(oklab(colors)).min() > least
    assert colors == expert_colors(256)[:experts]


def test_text_is_readable_on_every_expert_colour():
    colors, luminance = expert_colors(256), torch.tensor([0.2126, 0.7152, 0.0722])
    ratio = (linear(colors) @ luminance + 0.05) / (
        linear([*map(style.text_color, colors)]) @ luminance + 0.05
    )
    assert ratio.maximum(1 / ratio).min() > 4.5  # WCAG's level AA
