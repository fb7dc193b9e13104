"""Reports what breaks between two versions of the package. The extension is read from its stubs.

usage: python_api.py OLD_FOLDER NEW_FOLDER
"""

import sys
from typing import Any

import griffe


def exports(module: Any) -> set[str]:
    """The names in each public `__all__`. griffe misses the loss of one that is still imported."""
    inner = [each for each in module.modules.values() if not each.is_alias and not each.name.startswith("_")]
    return {f"{module.path}.{name}" for name in module.exports or []}.union(*map(exports, inner))


def is_private_base(breakage: Any) -> bool:
    """Whether a class has only lost bases that no user could name. Their members are checked by
    themselves."""
    is_of_bases = breakage.kind == griffe.BreakageKind.CLASS_REMOVED_BASE
    return is_of_bases and all(base.name.startswith("_") for base in breakage.old_value)


if __name__ == "__main__":
    old, new = (
        griffe.load("ringshard", search_paths=[folder], try_relative_path=False, allow_inspection=False)
        for folder in sys.argv[1:]
    )
    breakages = [one.explain() for one in griffe.find_breaking_changes(old, new) if not is_private_base(one)]
    breakages += [f"{name} is no longer in __all__" for name in sorted(exports(old) - exports(new))]
    sys.exit("\n".join(breakages) or 0)
