from pathlib import Path

import pytest

from moelab import __main__ as command

ROOT = Path(__file__).parents[2]
FIRST = Path("notebooks/01_start_here.ipynb")


def test_a_checkout_gives_every_notebook_and_page(tmp_path):
    command.main(["notebooks", str(tmp_path / "new" / "földer")])
    for pattern in ("notebooks/*.ipynb", "docs/*.md", "docs/images/*"):
        for path in ROOT.glob(pattern):
            assert (tmp_path / "new" / "földer" / path.relative_to(ROOT)).read_bytes() == path.read_bytes()


def test_a_second_run_keeps_an_edit_and_restores_what_was_deleted(tmp_path, capsys):
    command.main(["notebooks", str(tmp_path)])
    assert "kept" not in capsys.readouterr().out
    (tmp_path / FIRST).write_text("mine")
    (tmp_path / "docs" / "layer.md").unlink()
    command.main(["notebooks", str(tmp_path)])
    assert (tmp_path / FIRST).read_text() == "mine" and (tmp_path / "docs" / "layer.md").is_file()
    written, _, kept, _ = capsys.readouterr().out.splitlines()
    assert written.endswith(": 1") and kept.strip() == str(tmp_path / FIRST)


def test_it_writes_through_no_link_and_copies_no_checkpoint(tmp_path):
    source, target = tmp_path / "source", tmp_path / "target"
    for name in (FIRST, "docs/a.md", "docs/.ipynb_checkpoints/a.md", "docs/peers/__pycache__/b.pyc"):
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).write_text("ours")
    (target / FIRST).parent.mkdir(parents=True)
    (target / FIRST).symlink_to(tmp_path / "elsewhere")
    assert command.copy_manual(source, target) == ([Path("docs/a.md")], [FIRST])
    assert not (tmp_path / "elsewhere").exists()


def test_a_file_in_the_folder_s_place_is_named(tmp_path):
    (tmp_path / "taken").write_text("mine")
    with pytest.raises(SystemExit, match=r"cannot copy the notebooks into .*taken: .*Not a directory"):
        command.main(["notebooks", str(tmp_path / "taken")])


def test_a_package_without_its_notebooks_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr(command, "PACKAGE", tmp_path / "moelab")
    with pytest.raises(SystemExit, match="install it from a wheel or a clone"):
        command.main(["notebooks", str(tmp_path / "copy")])
    assert not (tmp_path / "copy").exists()


def test_it_says_when_the_notebooks_could_not_run(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(command.sys.modules, "ipywidgets", None)
    command.main(["notebooks", str(tmp_path)])
    assert "'notebooks' extra: pip install jupyterlab" in capsys.readouterr().out


def test_a_full_disk_leaves_no_half_file(tmp_path):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
    try:
        with pytest.raises(OSError, match="File too large"):
            command.copy_manual(ROOT, tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    written, kept = command.copy_manual(ROOT, tmp_path)
    assert FIRST in written and not kept and not list(tmp_path.rglob(".*"))
