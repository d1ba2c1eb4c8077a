"""Print constraints for the lowest version of each dependency that pyproject.toml allows."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
extras = project["optional-dependencies"]
for requirement in sorted({*project["dependencies"], *extras["io"], *extras["cluster"]}):
    print(re.sub(r"(\[.*\])?>=", "==", requirement))
