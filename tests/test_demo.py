import re
import subprocess
import sys

# The demo exits if nnx does not import, which would end the whole run.
import flax.nnx  # noqa: F401

from shardplan import demo


def test_the_demo_prints_its_plan_and_learns(monkeypatch, capsys):
    for name, size in {"LAYERS": 0, "WIDTH": 32, "LENGTH": 8}.items():
        monkeypatch.setattr(demo, name, size)
    demo.main()
    printed = capsys.readouterr().out
    losses = [float(loss) for loss in re.findall(r"loss (\d+\.\d+)", printed)]
    assert "model/embed/embedding" in printed and losses[-1] < losses[0]


def test_without_flax_it_says_what_to_install():
    code = "import sys; sys.modules['flax'] = None; import shardplan.demo"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 1 and done.stderr.strip().endswith('pip install -e ".[demo]"')
