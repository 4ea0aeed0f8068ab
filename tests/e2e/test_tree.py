"""Rules for the sources that neither the compiler nor the linker enforces."""

import re
from collections import defaultdict

from api import ROOT

# Each part of the code, and the parts that it may include.
KERNELS = {"common", "kernels"}
CHECKPOINT = KERNELS | {"worker/checkpoint"}
MODEL = CHECKPOINT | {"worker/model", "worker/text"}
SESSION = KERNELS | {"worker/session", "worker/engine", "worker/text", "parley"}
MAY_INCLUDE = {
    "common": {"common", "parley"},
    "gateway": {"common", "gateway", "parley"},
    "cli": KERNELS | {"cli", "parley"},
    "kernels": KERNELS,
    "worker/text": KERNELS | {"worker/text"},
    "worker/checkpoint": CHECKPOINT,
    "worker/model": MODEL,
    "worker/quantize": MODEL | {"worker/quantize"},
    "worker/parallel": MODEL | {"worker/parallel"},
    "worker/engine": KERNELS | {"worker/engine"},
    "worker/session": SESSION,
    "worker/feed": {"common", "parley", "worker/feed"},
    "worker/service": MODEL | SESSION | {"worker/feed", "worker/parallel", "worker/service"},
}


def sources(*folders):
    for folder in folders:
        for path in sorted((ROOT / folder).rglob("*")):
            if path.suffix in (".h", ".cc", ".cuh", ".cu"):
                yield str(path.relative_to(ROOT)), path.read_text()


def test_includes_point_one_way():
    wrong = [
        (name, other)
        for part, allowed in MAY_INCLUDE.items()
        for name, text in sources(part)
        for other in re.findall(r'^#include "((?:worker/)?\w+)/', text, re.MULTILINE)
        if other not in allowed | {"absl", "grpc"}
    ]
    assert wrong == []


def test_no_two_types_share_a_name():
    """The linker would give both the same inline destructor, in silence."""
    files = defaultdict(list)
    for name, text in sources(*MAY_INCLUDE, "tests"):
        scopes = []
        for line in text.splitlines():
            if opened := re.fullmatch(r"(?:inline )?namespace (\S*) ?\{", line):
                scopes.append(opened[1] or name)
            elif line.startswith("}  // namespace"):
                scopes = scopes[:-1]
            elif defined := re.match(r"(?:struct|class|enum class) (\w+) [^;]*\{", line):
                files["::".join([*scopes, defined[1]])].append(name)
    assert len(files) > 300
    assert {type_name: names for type_name, names in files.items() if len(names) > 1} == {}


def pages():
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        yield page, re.sub(r"(?s)```.*?```", "", page.read_text())


def test_the_manuals_links_lead_somewhere():
    anchors = {
        page: {
            re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
            for heading in re.findall(r"(?m)^#+ (.*)", text)
        }
        for page, text in pages()
    }
    broken = []
    for page, text in pages():
        for file, anchor in re.findall(r"\]\((?!https?:)([^#)]*)#?([^)]*)\)", text):
            target = (page.parent / file).resolve() if file else page
            if not target.exists() or (anchor and anchor not in anchors[target]):
                broken.append((page.name, file, anchor))
    assert broken == []


def test_the_files_that_the_manual_names_exist():
    folders = "benchmarks|cli|cmake|common|deploy|examples|gateway|kernels|scripts|tests|worker"
    missing = [
        (page.name, path)
        for page, text in pages()
        for path in re.findall(rf"`((?:{folders})/[a-z0-9_./-]+)[` ]", text)
        if not (ROOT / path).exists()
    ]
    assert missing == []
