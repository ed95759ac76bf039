"""Write docs/config.md from the config models: python docs/make_config_page.py"""

import json
from collections import defaultdict
from pathlib import Path

from asyncrl.config.algorithms import BUILT_IN
from asyncrl.config.validate import known_keys

PAGE = Path(__file__).with_name("config.md")
INTRODUCTION = """# Settings

Set these in a YAML file, as `key=value` on the command line, or as keywords from Python.
`docs/make_config_page.py` generates this page.

The env's and the wrappers' `kwargs` come back from a stored run as they went in: numbers, text, booleans, null, dates,
lists, tuples (`!tuple [1, 2]` in YAML) and dicts with such scalars as keys. Any other value must be passed again to
resume or evaluate. An unquoted `yes`, `no`, `on`, `off` or `None` among them is refused, since YAML reads it as text.

`${env:NAME}` in a value is read from the environment. It is stored and shown unexpanded, which is the best way to pass
a secret. Among `kwargs`, these are masked wherever a report, an event or a log quotes them:

- the value of such a variable, if it has six characters or more;
- the password in a URL, and `password=...` or the like in a connection string or a query;
- text under a key that ends in `password`, `pwd`, `secret`, `token`, `api_key`, `authorization` or the like.

Checkpoints leave the last two kinds out. If they are written in the settings themselves, only the run's `config.yaml`
holds them, with mode 0600; a resume and `asyncrl eval` read them there. A secret of any other form is not recognised.

There can be at most 65,536 envs and 1,024 workers. A file may have 200 kB, 32 levels of nesting and 100,000 values,
counting what its aliases stand for. Each algorithm has its own [`auto` values](algorithms.md#defaults).

| key | default | meaning |
|---|---|---|
"""
PER_ALGORITHM = "\n## Keys of some algorithms only\n\n| key | default | meaning | for |\n|---|---|---|---|\n"


def page() -> str:
    common, owners = known_keys(), defaultdict(list)
    for name, (_, section) in BUILT_IN.items():
        for key, field in known_keys(section, "algo.").items():
            if key not in common:
                owners[_cells(key, field)].append(name)
    rows = "".join(f"{_cells(key, field)}\n" for key, field in common.items() if field.description)
    own_rows = "".join(f"{cells} {', '.join(names)} |\n" for cells, names in owners.items())
    return INTRODUCTION + rows + PER_ALGORITHM + own_rows


def _cells(key, field) -> str:
    if field.is_required():
        return f"| `{key}` | | {field.description} |"
    default = field.default if isinstance(field.default, str) else json.dumps(field.default)
    return f"| `{key}` | `{default}` | {field.description} |"


if __name__ == "__main__":
    PAGE.write_text(page())
