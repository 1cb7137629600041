"""Exit with 0 if this interpreter has what an extra of pyproject.toml asks for.

python scripts/check_extra.py EXTRA [REQUIREMENTS_FILE]
"""

import sys
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from packaging.requirements import Requirement

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


def is_met(requirement):
    try:
        return requirement.specifier.contains(version(requirement.name), prereleases=True)
    except PackageNotFoundError:
        return False


project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
wanted = [*project["dependencies"], f"shardq[{sys.argv[1]}]"]
for file in sys.argv[2:]:
    wanted += [line for line in Path(file).read_text().splitlines() if line and line[0] != "#"]
unmet = []
while wanted:
    requirement = Requirement(wanted.pop())
    if requirement.marker and not requirement.marker.evaluate():
        continue
    if requirement.name == "shardq":
        for extra in requirement.extras:
            wanted += project["optional-dependencies"][extra]
    elif not is_met(requirement):
        unmet.append(str(requirement))
if unmet:
    sys.exit(f"Not installed: {', '.join(unmet)}")
