"""Write docs/config.md from the config models: python docs/make_config_page.py"""

import json
from pathlib import Path

from asyncrl.config.validate import known_keys

PAGE = Path(__file__).with_name("config.md")
INTRODUCTION = """# Settings

Set these in a YAML file, as `key=value` on the command line, or as keywords from Python.
`docs/make_config_page.py` generates this page.

`${env:NAME}` in a value is read from the environment. It is stored and shown unexpanded, so passwords stay out of
files. Where a report or a log quotes such a value from `env.kwargs`, of six characters or more, it is masked too.

There can be at most 65,536 envs and 1,024 workers. The algorithm's `auto` values are [PPO's defaults](ppo.md#defaults).

| key | default | meaning |
|---|---|---|
"""


def page() -> str:
    rows = [
        f"| `{key}` | {'' if field.is_required() else f'`{_spelled(field.default)}`'} | {field.description} |\n"
        for key, field in known_keys().items()
        if field.description
    ]
    return INTRODUCTION + "".join(rows)


def _spelled(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)


if __name__ == "__main__":
    PAGE.write_text(page())
