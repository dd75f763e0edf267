import json
import subprocess
import sys

import pytest
import torch

import moelab
from moelab.__main__ import main

LONG = "".join(f"Line {number} of a café's long text, 日本.\n" for number in range(8))


@pytest.fixture
def trace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trace = moelab.RoutingTrace.from_ids(torch.rand(96, 2, 4).topk(2).indices, 4, layers=[1, 2])
    trace.save("trace.safetensors")
    return trace


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A tiny model, and a tokenizer with a token for each byte and no padding token."""
    from tests.hf.models import tiny_config, transformers

    tokenizers, folder = pytest.importorskip("tokenizers"), tmp_path_factory.mktemp("model")
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({letter: i for i, letter in enumerate(letters)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    tokenizer, config = transformers.PreTrainedTokenizerFast(tokenizer_object=core), tiny_config("mixtral", 8)
    config.vocab_size = 256
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder), model, tokenizer


@pytest.mark.parametrize("name", ["plan.json", "plan.yaml", "plan.npz"])
def test_plan_saves_what_plan_placement_gives(trace, name, capsys):
    main(["plan", "trace.safetensors", "--ranks", "2", "--slots", "6", "--step-tokens", "8", "-o", name])
    wanted = moelab.plan_placement(trace, ranks=2, slots=6, step_tokens=8)
    assert moelab.Placement.load(name, ranks=2, layers=trace.layers) == wanted
    assert f"{wanted.score(trace, step_tokens=8):.3f}" in capsys.readouterr().out


def test_plan_takes_a_table_and_prints_a_warning_as_one_line(trace, capsys):
    trace.to_pandas().assign(label="edited").to_csv("log.csv")
    main(["plan", "log.csv", "--num-experts", "4", "--ranks", "2", "-o", "plan.npz"])
    assert moelab.Placement.load("plan.npz") == moelab.plan_placement(trace, ranks=2)
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("moelab plan: warning: log.csv: label differs")


def test_record_loses_no_token_of_a_long_file(saved, tmp_path):
    folder, model, tokenizer = saved
    (tmp_path / "book.txt").write_bytes(LONG.replace("\n", "\r\n").encode("utf-8-sig"))
    (tmp_path / "chat.jsonl").write_text("".join(json.dumps({"text": x}) + "\n" for x in ("a\nb", "", "cd")))
    files = [str(tmp_path / name) for name in ("book.txt", "chat.jsonl")]
    main(["record", folder, *files, "--max-length", "29", "-o", str(tmp_path / "out")])
    trace = moelab.load_trace(tmp_path / "out")
    assert "".join(trace.text("book").tokens) == LONG and trace.labels[-3:] == ("book", "chat", "chat")
    assert trace.text_ids.bincount().max() <= 29 + 2  # a piece ends with a whole character
    with moelab.record(model) as recording:
        model(tokenizer(LONG[:10], return_tensors="pt").input_ids)
    assert torch.equal(trace.ids[:10], recording.trace.ids)


def test_record_by_lines(saved, tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
        (tmp_path / name / "prompts.txt").write_text(f"{name}\n\n two\n")
    files = [str(tmp_path / name / "prompts.txt") for name in "ab"]
    main(["record", saved[0], *files, "--lines", "--logits", "-o", str(tmp_path / "out"), "--layers", "1"])
    trace = moelab.load_trace(tmp_path / "out")
    assert ["".join(trace.text(i).tokens) for i in range(4)] == ["a", " two", "b", " two"]
    assert trace.labels[::2] == tuple(files) and trace.layers == (1,) and trace.logits is not None


@pytest.mark.parametrize(
    ("line", "says"),
    [
        ("plan absent --ranks 2 -o nowhere/plan.json", "there is no folder"),
        ("plan absent --ranks 2 -o plan.txt", "must end in .json"),
        ("plan absent --ranks 2 -o plan.json", "No such file.*absent"),
        ("plan ids.npz --ranks 2 -o ids.npz", "one of the inputs"),
        ("plan trace.safetensors --ranks 0 -o plan.json", "ranks must be"),
        ("record ./ a.txt -o nowhere/out", "there is no folder"),
        ("record ./ a.txt -o .", "not a regular file"),
        ("record ./ a.txt -o a.txt", "one of the inputs"),
        ("record ./ a.txt -o old.txt", "only a .safetensors file is replaced"),
        ("record ./ a.csv -o out", "a.csv: save its texts as .jsonl"),
        ("record ./ a.txt -o out --max-length 0", "--max-length must be"),
        ("record ./absent a.txt -o out", "absent is not a model's folder"),
        ("record ./ absent.txt -o out", "No such file.*absent.txt"),
        ("record ./ a.txt blank.txt -o out", "blank.txt: it has no text"),
        ("record ./ old.txt -o out", "old.txt: 'utf-8' codec"),
        ("record ./ a.jsonl -o out", 'a.jsonl: record 1 has no field "text"'),
    ],
)
def test_an_error_is_one_line_and_writes_nothing(trace, tmp_path, line, says):
    for name, data in {"a.txt": b"a", "blank.txt": b" \n", "old.txt": b"\xe9", "a.jsonl": b"{}"}.items():
        (tmp_path / name).write_bytes(data)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(SystemExit, match=rf"\Amoelab {line.split()[0]}: .*{says}.*\Z"):
        main(line.split())
    assert before == {path: path.read_bytes() for path in tmp_path.iterdir()}


def test_exit_codes(tmp_path, monkeypatch):
    line = ["plan", str(tmp_path / "absent"), "--ranks", "2", "-o", str(tmp_path / "plan.json")]
    done = subprocess.run([sys.executable, "-m", "moelab", *line], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)

    def interrupted(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(moelab, "load_trace", interrupted)
    for arguments, code in ((line[:2], 2), (line, 130)):
        with pytest.raises(SystemExit) as stop:
            main(arguments)
        assert stop.value.code == code
