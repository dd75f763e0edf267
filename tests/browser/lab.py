"""A JupyterLab of our own on loopback, and a headless Chromium that looks at it."""

import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import nbformat
from playwright.sync_api import expect, sync_playwright

NOTEBOOKS = Path(__file__).parents[2] / "notebooks"
PATIENCE_S = int(
    os.environ.get("MOELAB_TEST_PATIENCE", 300)
)  # for any one condition; only a fault waits this long
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic", "--disable-sync"]

expect.set_options(timeout=PATIENCE_S * 1000)


class Lab:
    def __init__(self, page, url, token, root):
        self.page, self._url, self._token, self._root = page, url, token, root

    def run(self, notebook):
        """Open a notebook without its stored outputs, and run all its cells."""
        for cell in notebook.cells:
            if cell.cell_type == "code":
                cell.outputs, cell.execution_count = [], None
        name = secrets.token_hex(4)
        nbformat.write(notebook, self._root / f"{name}.ipynb")
        self.page.goto(f"{self._url}lab/workspaces/{name}/tree/{name}.ipynb?token={self._token}")
        self.page.wait_for_function(
            "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status === 'idle'"
        )
        self.page.evaluate("jupyterapp.restored.then(() => jupyterapp.shell.collapseLeft())")
        self.page.evaluate(
            "void jupyterapp.commands.execute('notebook:run-all-cells').finally(() => ran = 1)"
        )
        self.page.wait_for_function("window.ran")

    def errors(self):
        """The text of each traceback and warning."""
        cells = self.page.evaluate("jupyterapp.shell.currentWidget.model.toJSON().cells")
        outputs = [output for cell in cells for output in cell.get("outputs", [])]
        return [o.get("traceback") or o["text"] for o in outputs if "ename" in o or o.get("name") == "stderr"]

    def widget(self, call):
        """The widget under the cell whose source has the text `call`, scrolled into view."""
        self.page.evaluate(
            """call => {
                const notebook = jupyterapp.shell.currentWidget.content;
                const has = ({model}) => model.type === 'code' && model.sharedModel.source.includes(call);
                notebook.deselectAll();
                notebook.activeCellIndex = notebook.widgets.findIndex(has);
                return notebook.scrollToItem(notebook.activeCellIndex, 'start');
            }""",
            call,
        )
        widget = self.page.locator(".jp-Cell.jp-mod-active .jp-OutputArea-output > .lm-Widget").last
        expect(widget.locator("img, .moelab").first).to_be_visible()
        return widget

    def evaluate(self, code):
        """Run Python in the notebook's kernel, and return its result as text."""
        return self.page.evaluate(
            """async code => {
                const {kernel} = jupyterapp.shell.currentWidget.sessionContext.session;
                const future = kernel.requestExecute({code});
                let result;
                future.onIOPub = ({content}) => (result ??= content.data?.['text/plain'] ?? content.evalue);
                await future.done;
                return result;
            }""",
            code,
        )

    def stop_kernel(self):
        self.page.evaluate("jupyterapp.serviceManager.sessions.shutdownAll()")


def read(name):
    return nbformat.read(NOTEBOOKS / name, as_version=4)


def move(widget, label):
    """Move the slider or menu that has this label on by one, and wait for the image that answers."""
    image = widget.locator("img")
    before = image.get_attribute("src")
    control = widget.locator(".widget-inline-hbox", has=widget.page.get_by_text(label, exact=True))
    if (menu := control.locator("select")).count():
        menu.select_option(index=menu.evaluate("menu => (menu.selectedIndex + 1) % menu.length"))
    else:
        control.locator(".noUi-handle").press("ArrowRight")
    expect(image).not_to_have_attribute("src", before)
    image.evaluate("image => image.decode()")


@contextmanager
def open_lab(folder, **page_options):
    """Everything that the server, its kernels and the browser write goes under `folder`."""
    with _serve(folder) as (url, token), sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)
        page = browser.new_page(**{"viewport": {"width": 1280, "height": 1100}, **page_options})
        page.set_default_timeout(PATIENCE_S * 1000)
        yield Lab(page, url, token, folder / "root")


@contextmanager
def _serve(folder):
    settings = folder / "config/lab/user-settings/@jupyterlab/apputils-extension"
    settings.mkdir(parents=True)
    (settings / "notification.jupyterlab-settings").write_text('{"fetchNews": "false"}')
    (folder / "root").mkdir()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    token, log = secrets.token_hex(16), folder / "server.log"
    places = {f"JUPYTER_{name.upper()}_DIR": str(folder / name) for name in ("config", "data", "runtime")}
    env = os.environ | places | {"IPYTHONDIR": str(folder / "ipython"), "JUPYTER_TOKEN": token}
    env["OMP_NUM_THREADS"] = "1"  # threads that spin on busy cores can stall for minutes
    command = [sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root", "--ip=127.0.0.1"]
    command += [f"--port={port}", f"--ServerApp.root_dir={folder / 'root'}"]
    command += ["--LabApp.expose_app_in_browser=True", "--LabApp.extension_manager=readonly"]
    command += ["--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    with log.open("w") as output:
        server = subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
    try:
        deadline = time.monotonic() + PATIENCE_S
        while (url := _listening_at(folder / "runtime")) is None:
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.1)
        yield url, token
    finally:
        server.terminate()  # it stops its kernels first
        server.wait(PATIENCE_S)


def _listening_at(runtime):
    """The server's own word, since it takes another port if ours was taken meanwhile."""
    try:
        info = json.loads(next(runtime.glob("jpserver-*.json")).read_text())
        socket.create_connection(("127.0.0.1", info["port"])).close()
    except (StopIteration, json.JSONDecodeError, ConnectionRefusedError):
        return None
    return f"http://127.0.0.1:{info['port']}/"
