"""Registers the four variants when, and only when, rl-zoo3 is imported, and says how to get a missing Box2D.

``sb3_double_dueling.pth`` imports this module at every start of Python, so it imports nothing but ``sys``.
"""

import sys

# The zoo's module -> the function of sb3_double_dueling.zoo to call once that module has run.
_AFTER_IMPORT = {"rl_zoo3": "add_algorithms", "rl_zoo3.exp_manager": "register"}
_BOX2D_ENVS = "gymnasium.envs.box2d"
# Gymnasium's own advice fails, since pip hides swig from the build.
_BOX2D_ADVICE = (
    "LunarLander and the other Box2D envs need Box2D, which has no wheel. To build it, install a C++ compiler, "
    "then run `pip install swig setuptools wheel` and `pip install --no-build-isolation box2d-py`."
)


def _extend(module_name):
    try:
        from sb3_double_dueling import zoo

        getattr(zoo, _AFTER_IMPORT[module_name])()
    except Exception as error:  # The zoo's own algorithms must keep working.
        import warnings

        warnings.warn(f"sb3-double-dueling could not add its algorithms to rl-zoo3: {error!r}", stacklevel=1)


class _Loader:
    """The module's own loader, followed by our registration or advice."""

    def __init__(self, loader):
        self._loader = loader

    def __getattr__(self, name):
        return getattr(self._loader, name)

    def exec_module(self, module):
        module.__loader__ = module.__spec__.loader = self._loader
        try:
            self._loader.exec_module(module)
        except Exception as error:
            if isinstance(error.__cause__, ModuleNotFoundError) and error.__cause__.name == "Box2D":
                error.args = (_BOX2D_ADVICE,)
            raise
        if module.__name__ in _AFTER_IMPORT:
            _extend(module.__name__)


class _Finder:
    def find_spec(self, name, path=None, target=None):
        if name not in _AFTER_IMPORT and name != _BOX2D_ENVS:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                if spec.loader is not None:
                    spec.loader = _Loader(spec.loader)
                return spec
        return None


# A .pth file may run twice, but a module is imported once.
sys.meta_path.insert(0, _Finder())
