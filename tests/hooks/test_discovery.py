"""Finding installed plugins by entry point."""

import json
import sys

import pytest

from delegate_sdk import PluginError
from delegate_sdk.cli import main
from delegate_sdk.hooks.plugins import find_plugin, installed

PLUGIN = """
from delegate_sdk.hooks import Backend, hookimpl
delegate_backend = hookimpl(lambda: Backend({name!r}, hook_version={version}))
delegate_partition = hookimpl(lambda: True)
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    def write(package, name, source=None, version=1, attribute=""):
        (tmp_path / f"{package}.py").write_text(source or PLUGIN.format(name=name, version=version))
        (info := tmp_path / f"{package}-1.0.dist-info").mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[other]\n{name} = os\n[delegate_sdk]\n{name} = {package}{attribute}\n")
        monkeypatch.syspath_prepend(tmp_path)
        packages.append(package)

    packages = []
    yield write
    for package in packages:
        sys.modules.pop(package, None)


def test_broken_plugins_are_reported_and_do_not_stop_the_others(install, capsys):
    install("good_package", "good")
    install("broken_package", "broken", "import no_such_driver")
    install("quitter_package", "quitter", "raise SystemExit('no device')")
    install("future_package", "future", version=2)
    assert {"good", "broken", "quitter", "future"} <= installed().keys()
    assert find_plugin("good").name == "good" and "future_package" not in sys.modules
    causes = {"broken": "no_such_driver", "quitter": "no device", "future": "hook version 2"}
    for name, cause in causes.items():
        with pytest.raises(PluginError, match=f"the plugin {name} .*{cause}"):
            find_plugin(name)
    main(["backends", "--json"])
    listing = json.dumps(json.loads(capsys.readouterr().out))
    assert all(text in listing for text in ('"good"', *causes.values()))


def test_an_entry_point_may_name_an_object(install):
    source = PLUGIN.format(name="inner", version=1) + "import sys\nhooks = sys.modules[__name__]"
    install("inner_package", "inner", source, attribute=":hooks [extra]")
    assert find_plugin("inner").name == "inner"


def test_a_missing_ambiguous_or_misnamed_backend_is_an_error(install):
    install("one_package", "twice")
    install("two_package", "twice")
    install("alias_package", "alias", PLUGIN.format(name="real", version=1))
    for name, message in {
        "twice": "one_package and two_package both give twice",
        "alais": r"did you mean alias\?",
        "alias": "gives a backend called real",
    }.items():
        with pytest.raises(PluginError, match=message):
            find_plugin(name)
