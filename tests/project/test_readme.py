import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_the_example_runs(tmp_path, monkeypatch, capsys):
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    monkeypatch.chdir(tmp_path)
    exec(compile(example, "example.py", "exec"), {})
    assert "compiled as planned" in capsys.readouterr().out
    assert (tmp_path / "plan.json").exists()


def test_links_between_pages_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name} links to {path}"
            if anchor:
                prose = re.sub(r"```.*?```", "", target.read_text(), flags=re.DOTALL)
                titles = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
                anchors = [re.sub(r"[^\w\- ]", "", t.lower()).replace(" ", "-") for t in titles]
                assert anchor in anchors, f"{page.name} links to {path}#{anchor}"


def test_the_index_lists_every_page():
    index = (ROOT / "README.md").read_text().partition("## Manual")[2]
    pages = {page.relative_to(ROOT).as_posix() for page in ROOT.glob("docs/**/*.md")}
    assert set(re.findall(r"\((docs/\S+\.md)\)", index)) == pages


def test_the_files_that_the_code_and_the_manual_name_exist():
    for files, named in (
        ("shardplan/**/*.py", r"(?<![\w/])docs/[\w/-]+\.md"),
        ("docs/**/*.md", r"`((?:shardplan|tests|benchmarks)/[\w/.]+)"),
    ):
        paths = {path for file in ROOT.glob(files) for path in re.findall(named, file.read_text())}
        assert paths
        assert not [path for path in paths if not (ROOT / path).exists()]
