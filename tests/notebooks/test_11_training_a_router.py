import math

import pytest
import torch

from tests.notebooks.running import run

PLAIN, REMEDIES, OURS = "no balancing", ("auxiliary loss", "bias update"), "my router"
SMALL = dict(STEPS=8, BATCH=32)


@pytest.fixture(scope="module")
def default():
    return run(11)


def counts(done, name):
    return done["runs"][name].counts_by_step()[:, 0].double()


def answer(done):
    """{run: [busiest, starved, dropped in %, loss]}, once each has been computed again from the counts."""
    rows = [line.strip().rsplit(maxsplit=4) for line in done.answer.splitlines()[2:]]
    table = {name: [float(cell.rstrip("%")) for cell in cells] for name, *cells in rows}
    assert list(table) == list(done["RUNS"])
    for name, found in table.items():
        end = counts(done, name)[-max(1, done["STEPS"] // 4) :]
        capacity = (done["CAPACITY_FACTOR"] * end.mean(1, keepdim=True)).ceil()
        assert found[0] == pytest.approx((end.amax(1) / end.mean(1)).mean().item(), abs=0.0051)
        assert found[1] == (end.mean(0) < end.mean() / 5).sum()
        assert found[2] == pytest.approx(100 * float((end - capacity).relu().sum() / end.sum()), abs=0.051)
        assert found[3] == round(done["losses"][name][done["STEPS"] - 1], 2)
    return table


def test_the_examples_by_hand(default):
    assert "Switch loss 1.20" in default.text and "experts: 0 0 -1 1" in default.text
    assert f"without the padding 1.00, z-loss {math.log(10) ** 2:.2f}" in default.text
    logits = default["logits"].clone().requires_grad_()
    default["balancing"].switch_loss(logits, default["routing"]).backward()
    assert (logits.grad[:, 0] > 0).all() and (logits.grad[:, 1] < 0).all()


def test_imbalance_is_there_at_first_and_feeds_itself(default):
    busiest, starved, *_ = answer(default)[PLAIN]
    plain, text = counts(default, PLAIN), default["text"]
    assert 1.4 < plain[0].max() / plain[0].mean() < busiest
    assert text.count(" ") > len(text) / 6 and round(len(text) / 1000) == 10
    assert plain[:10].sum(0)[plain[-50:].sum(0).argmax()] > plain[:10].sum(0).mean()
    assert plain[0].min() > 0 and starved > 1


def test_what_the_remedies_and_the_new_router_do(default):
    peak, starved, lost, loss = ({name: row[i] for name, row in answer(default).items()} for i in range(4))
    assert default["chance"].megatron_imbalance_factor == pytest.approx(1.25, abs=0.02)
    for name in REMEDIES:
        assert starved[name] == 0 and 1.2 < peak[name] < 1.5 and lost[name] < 3
        assert torch.equal(counts(default, name)[0], counts(default, PLAIN)[0])
    assert counts(default, OURS)[0].max() < counts(default, PLAIN)[0].max()
    assert starved[OURS] == 0 and peak[OURS] < 0.6 * peak[PLAIN]
    assert lost[PLAIN] > 5 * max(lost[name] for name in (*REMEDIES, OURS))
    assert max(loss.values()) - min(loss.values()) < 0.1
    assert 0 < default["no_experts"] - max(loss.values()) < 0.1


def test_other_sizes_and_every_cell_twice():
    done = run(11, **SMALL, EXPERTS=5, TOP_K=2, SEED=7, CAPACITY_FACTOR=1)
    assert len(answer(done)) == 4 and counts(done, OURS).sum(1).tolist() == [64] * 8
    assert list(done["losses"][OURS]) == list(range(8))
    assert done["chance"].mean.unique().tolist() == [64 / 5]
    done.assert_cells_can_be_run_again()
    assert torch.get_default_dtype() == torch.float32


def test_a_reader_s_routers_are_used_on_equal_terms():
    edit = """
class Unused(moelab.Router):
    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        self.spare = nn.Linear(9, 9)

    def logits(self, x):
        torch.rand(3)
        return super().logits(x)

class Last(moelab.Router):
    def forward(self, x):
        ids, weights = super().forward(x)
        return moelab.Routing(torch.full_like(ids, 7).index_fill(0, torch.tensor(0), -1), weights)

RUNS = {"a": {}, "b": dict(router=Unused), "all but one to 7": dict(router=Last)}
"""
    done = run(11, edit, **SMALL)
    assert torch.equal(counts(done, "a"), counts(done, "b")) and done["losses"]["a"] == done["losses"]["b"]
    assert counts(done, "all but one to 7").tolist() == [[0] * 7 + [31]] * 8
    assert answer(done)["all but one to 7"][:2] == [8, 7]


def test_a_reader_s_text_one_run_and_one_step(tmp_path):
    (path := tmp_path / "mine.txt").write_bytes("Да, ёж\r\n".encode("utf-8-sig") + "да, ёж\r\n".encode() * 2)
    done = run(11, TEXT=str(path), RUNS={"only": {}}, STEPS=1, BATCH=4)
    assert "13 rows to train on, 2 held out, 7 characters" in done.text and len(answer(done)) == 1


def test_bad_settings_are_named(tmp_path):
    (short := tmp_path / "short.txt").write_text("too short")
    for settings, says in [
        (dict(TEXT=short), "at least 20 characters"),
        (dict(STEPS=0), "STEPS and BATCH"),
        (dict(TOP_K=9), "top_k"),
        (dict(RUNS={}), "1 to 6"),
    ]:
        with pytest.raises(ValueError, match=says):
            run(11, **settings)
