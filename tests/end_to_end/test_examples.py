"""Every example runs, and so does the code of the README and of the pages listed here.

A page's `python` blocks run in order, as one script. One that follows the line `<!-- not run -->` is left out.
"""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).resolve().parents[2]
PAGES = [
    "README.md",
    "docs/autograph.md",
    "docs/options.md",
    "docs/control-flow.md",
    "docs/scatter.md",
    "docs/fallbacks.md",
    "docs/debugging.md",
    "docs/estimate.md",
]
PAGES += ["docs/custom-ops.md", "docs/flex-attention.md"]
PAGES += [pytest.param(f"docs/{name}.md", marks=pytest.mark.slow) for name in ("language-models", "quantisation")]
BLOCK = re.compile(r"(?<!<!-- not run -->\n)^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
EXAMPLES = sorted(path.name for path in (ROOT / "examples").glob("*.py"))
MARKS = dict.fromkeys(("chat.py", "export_and_serve.py", "generation_loop.py"), pytest.mark.slow)
# Each example also holds its own results against eager.
PRINTS = {
    "chat.py": ["Compiled graphs: 1. Eager ops in them: 0."],
    "demo.py": ["could not be downloaded", "hard batch: largest error", "@triton.jit"],
    "graph_network.py": ["2001 edges on cpu: as in eager", "1 graph for host", "eager ops: none"],
    "training_loop.py": ["step 50: loss 0.0", "2 graphs for host", "eager ops: none"],
}
ARGUMENTS = {"chat.py": ["--emulator", "--int8"]}


def in_child(script, folder, *runner, arguments=None, **variables):
    command = [sys.executable, *runner, str(script), *(arguments or ARGUMENTS.get(script.name, ()))]
    done = subprocess.run(command, cwd=folder, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def run(tmp_path, monkeypatch, capfd):
    def run(script):
        """In this process, which is quicker, unless the script changes it for good or downloads."""
        if re.search("emulator|transformers|logging", script.read_text()):
            return in_child(script, tmp_path, HF_HUB_OFFLINE="1", HF_HOME=str(tmp_path), HF_HUB_CACHE=str(tmp_path))
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [str(script)])
        monkeypatch.syspath_prepend(script.parent)
        torch.compiler.reset()
        # Dynamo remembers a module by its name for good, so each script is the main one under a name of its own.
        name, copy = f"main_of_{tmp_path.name}", tmp_path / f"run_{script.name}"
        copy.write_text(script.read_text().replace('__name__ == "__main__"', f'__name__ in ("__main__", "{name}")'))
        with torch.enable_grad():
            runpy.run_path(str(copy), run_name=name)
        return capfd.readouterr().out

    return run


@pytest.mark.parametrize("name", [pytest.param(name, marks=MARKS.get(name, ())) for name in EXAMPLES])
def test_example(name, run):
    printed = run(ROOT / "examples" / name)
    assert printed and all(text in printed for text in PRINTS.get(name, ())), printed


@pytest.mark.slow
def test_the_demo_with_its_pretrained_model(tmp_path):
    printed = in_child(ROOT / "examples" / "demo.py", tmp_path)
    assert "4 sentences: largest error" in printed and printed.count("eager ops: none") == 2, printed


@pytest.mark.slow
@pytest.mark.parametrize("precision", [[], ["--int8"]])
def test_the_chat_with_its_pretrained_model(precision, tmp_path):
    arguments = ["What is the capital of France?", "--max-new-tokens", "12", *precision]
    printed = in_child(ROOT / "examples" / "chat.py", tmp_path, arguments=arguments)
    assert "Paris" in printed and "Compiled graphs: 1. Eager ops in them: 0." in printed, printed


@pytest.mark.parametrize("page", PAGES)
def test_page(page, run, tmp_path):
    blocks = BLOCK.findall((ROOT / page).read_text())
    assert blocks, f"{page} has no code to run"
    (script := tmp_path / "page.py").write_text("\n".join(blocks))
    run(script)


def test_the_first_ascend_program_on_the_emulator(tmp_path):
    (script := tmp_path / "first.py").write_text(BLOCK.findall((ROOT / "docs/ascend.md").read_text())[0])
    assert "1 graph for ascend" in in_child(script, tmp_path, "-m", "npu_inductor.emulator")
