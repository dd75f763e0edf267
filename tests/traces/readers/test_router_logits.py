import pytest
import torch

import moelab
from moelab import RoutingTrace


def test_matches_what_a_padded_transformers_model_routed():
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.OlmoeConfig(
        **sizes, num_hidden_layers=2, num_experts=6, num_experts_per_tok=2, eos_token_id=0
    )
    model = transformers.OlmoeForCausalLM(config).eval()
    mask = torch.tensor([[1, 1, 1, 1], [0, 0, 1, 1]])
    with moelab.record(model) as recording:
        output = model(torch.randint(2, 50, (2, 4)), attention_mask=mask, output_router_logits=True)
    trace = RoutingTrace.from_router_logits(output.router_logits, 2, attention_mask=mask)
    assert torch.equal(trace.ids, recording.trace.ids)
    assert trace.text_ids.tolist() == [0, 0, 0, 0, 1, 1]
    torch.testing.assert_close(trace.margins(), recording.trace.margins())


def test_probabilities_and_dense_layers(device):
    logits = torch.randn(5, 6, device=device)
    plain = RoutingTrace.from_router_logits([logits, -logits], 2, layers=[1, 3])
    probs = RoutingTrace.from_router_logits((None, logits.softmax(1), None, (-logits).softmax(1)), 2)
    assert plain.layers == probs.layers == (1, 3) and torch.equal(plain.ids, probs.ids)
    torch.testing.assert_close(plain.margins(), probs.margins())


@pytest.mark.parametrize(
    ("logits", "options", "message"),
    [
        (None, {}, "output_router_logits=True"),
        ([torch.ones(4, 3), torch.ones(4, 5)], {}, r"router_logits\[1\] must have shape \[4, 3\]"),
        ([torch.ones(4, 1)], {}, "top_k must be between 1 and 1"),
        ([torch.ones(4, 3)], {"attention_mask": [[1, 1, 1]]}, "attention_mask must cover the 4 rows"),
        ([torch.full((4, 3), torch.nan)], {}, "NaN"),
    ],
)
def test_bad_arguments(logits, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        RoutingTrace.from_router_logits(logits, 2, **options)
