"""The rule on includes: a module takes only from those before it, and public from public."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
MODULES = ["allocator", "scoped", "kernels", "runtime", "ops", "safety", "tools", "bindings"]
INCLUDE = re.compile(rf'^#include ["<](aliquot/)?({"|".join(MODULES)})/(.*)[">]', re.MULTILINE)


def breaches(module, text, is_public):
    return [
        found[0]
        for found in INCLUDE.finditer(text)
        if MODULES.index(found[2]) > MODULES.index(module) or (is_public and not found[1])
    ]


@pytest.mark.parametrize("module", MODULES)
def test_a_module_keeps_to_the_rule(module):
    sources = [path for path in (ROOT / module).rglob("*") if path.suffix in (".h", ".cc")]
    assert sources
    for path in sources:
        is_public = path.is_relative_to(ROOT / module / "include")
        assert not breaches(module, path.read_text(), is_public), path


def test_the_rule_sees_both_kinds_of_breach():
    assert breaches("scoped", '#include "aliquot/runtime/model.h"', is_public=False)
    assert breaches("runtime", '#include "scoped/storage.h"', is_public=True)
    assert not breaches("runtime", '#include "scoped/storage.h"', is_public=False)


def test_the_runtimes_folders_keep_their_order():
    order = ["graph", "formats", "weights", "compile", "execute", "state", "model"]
    for index, folder in enumerate(order):
        for path in (ROOT / "runtime" / folder).rglob("*.[ch]*"):
            included = re.findall(r'^#include "runtime/(\w+)/', path.read_text(), re.MULTILINE)
            assert set(included) <= set(order[: index + 1]), path
