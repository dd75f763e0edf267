import pytest
import torch

from moelab.bench.logits import FILTERS, ROWS, TEMPERATURE, count_forbidden, lowest_allowed, make_logits


def test_each_kind_of_row_is_what_its_name_says(device):
    rows = {kind: make_logits(kind, 2, 20_000, device) for kind in ROWS}
    top = {kind: (logits.float() / TEMPERATURE).softmax(1).amax(1) for kind, logits in rows.items()}
    assert top["flat"].max() < 1e-4 and top["peaked"].min() > 0.98
    for kind in ("zipf", "clustered"):
        ranked = rows[kind].sort(descending=True)
        fall = ranked.values[:, 99] - ranked.values[:, 9999]
        assert fall.tolist() == pytest.approx([1.1 * 4.605] * 2, abs=0.25)  # 4.605 is ln 100
        assert ((ranked.indices[:, :50] < 1024).float().mean() > 0.8) == (kind == "clustered")
    assert torch.equal(rows["zipf-bf16"], rows["zipf"].bfloat16())
    assert not torch.equal(*rows["zipf"].argsort())


@pytest.mark.parametrize("name", FILTERS)
@pytest.mark.parametrize("kind", ROWS)
def test_the_allowed_tokens_are_those_of_transformers_and_hardly_more(kind, name, device):
    transformers = pytest.importorskip("transformers")
    logits, (top_k, top_p) = make_logits(kind, 3, 4096, device), FILTERS[name]

    def kept(top_k, top_p):
        scores = logits.double() / TEMPERATURE
        if top_k:
            scores = transformers.TopKLogitsWarper(top_k)(None, scores)
        return transformers.TopPLogitsWarper(min(top_p, 1.0))(None, scores).isfinite()

    allowed = logits.double() >= lowest_allowed(logits, top_k, top_p)[:, None]
    looser = (
        kept(int(1.3 * top_k), top_p + 0.04)
        if kind == "zipf-bf16"
        else kept(int(1.03 * top_k), top_p + 0.002)
    )
    assert (allowed >= kept(top_k, top_p)).all()
    assert (allowed.sum(1) <= looser.sum(1) + 1).all()


def test_ids_that_are_too_unlikely_or_no_token_are_counted():
    logits = torch.tensor([[3.0, 1.0, 2.0]]).expand(5, -1)
    ids = torch.tensor([0, 2, 1, -1, 3], dtype=torch.int32)
    assert count_forbidden(ids, logits, lowest_allowed(logits, 2, 1.0)) == 3
    assert count_forbidden(ids, logits, lowest_allowed(logits, 0, 1.0)) == 2
