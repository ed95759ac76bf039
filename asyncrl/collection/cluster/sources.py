"""The user's own source files, for nodes that share no file system with the run."""

import contextlib
import os
import sys
from pathlib import Path

from asyncrl.collection.cluster.messages import Code
from asyncrl.errors import ConfigError
from asyncrl.files import own_digest
from asyncrl.recipe import EnvRecipe
from asyncrl.references import MIRROR_VARIABLE, mirrored

_MOST_BYTES = 50 << 20


def gather_code(recipe: EnvRecipe) -> Code:
    """The files as the run found them at its start, so that a node that joins later runs the same version."""
    files = recipe.code.files
    if (size := sum(map(len, files.values()))) > _MOST_BYTES:
        raise ConfigError(f"The env's source is {size >> 20} MB, and at most 50 are sent. Install it on the nodes.")
    return Code(files, list(recipe.code.folders), own_digest(), str(Path.cwd()))


def unpack_code(code: Code, mirror: Path) -> None:
    """Make this process's children find the files."""
    if code.digest != own_digest():
        raise ConfigError("its asyncrl is not the same as the run's. Install one version on all nodes.")
    with contextlib.suppress(OSError):  # this node may have no such folder
        os.chdir(code.working_directory)
    if all(Path(path).is_file() and Path(path).read_bytes() == content for path, content in code.files.items()):
        sys.path += code.folders  # the file system is shared, and the env may read data that lies beside it
        return
    for path, content in code.files.items():
        (copy := mirrored(mirror, Path(path))).parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(content)
    os.environ[MIRROR_VARIABLE] = str(mirror)
    # Ray puts the driver's folders on the path, where a node may have an older copy.
    sys.path[:] = [entry for entry in sys.path if entry not in code.folders or Path(entry, "asyncrl").is_dir()]
    sys.path += [str(mirrored(mirror, Path(folder))) for folder in code.folders]
